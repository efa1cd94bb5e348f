"""One rank's models and memory, as the things that commands change between steps."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from torch import Tensor

from ..models.mtp import MtpHead
from ..startup.load import LoadedModel
from .offload import Offload
from .weights import Weights

Tensors = Mapping[str, Tensor]


class WorkerCommand(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """What every rank does at the same point between steps. Each subclass applies itself."""

    can_retry: ClassVar[bool] = False  # whether it changes nothing if it finds no memory

    def apply(self, worker: "Worker", tensors: Tensors) -> Any:
        """Only the first rank is given the `tensors`, which `Ranks.share` passes on."""
        raise NotImplementedError


class Worker:
    def __init__(self, loaded: LoadedModel) -> None:
        self.ranks = loaded.ranks
        self.checkpoint = loaded.checkpoint
        self.has_media = loaded.media is not None
        self.runner = loaded.runner
        self.runners = list(filter(None, [loaded.runner, loaded.draft_runner]))
        heads = [each.model for each in self.runners if isinstance(each.model, MtpHead)]
        self.weights = Weights([loaded.runner.model, *heads])
        self.offloaded: dict[str, Offload] = {}  # the parts that are asleep, by tag
        self.dropped: dict[object, str] = {}  # the destinations that await weights, and their names

    def collective_rpc(self, command: WorkerCommand, tensors: Tensors) -> Any:
        """Applies a command here, and has the other ranks do the same."""
        self.ranks.broadcast(msgspec.msgpack.encode(command))
        return command.apply(self, tensors)
