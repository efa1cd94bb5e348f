"""What each rank does once it has started.

The first rank schedules and samples. The others run the steps that it sends, since the scheduler's
choices follow a clock and would diverge.
"""

import contextlib
import logging
import weakref

import msgspec
import torch
from torch import Tensor

from ..config import EngineConfig
from ..control import commands
from ..control.worker import Worker
from ..core.batch import Batch, upload_batch
from ..core.worker.ranks import Ranks
from ..core.worker.runner import ForwardPass
from ..errors import describe
from ..kv_transfer import copier
from ..lora import forward
from ..startup.load import start
from .group import Group
from .messages import StepMessage
from .processes import RankProcesses

_DISMISSAL = b""  # the message that ends the other ranks
_SECONDS_FOR_A_REASON = 2

_Command = (
    commands.Rewrite
    | commands.Sleep
    | commands.Wake
    | forward.AddLora
    | forward.RemoveLora
    | copier.ReadBlocks
    | copier.WriteBlocks
)


class _Rank(Ranks):
    """One of several ranks. Any but the first has no one to tell of its steps."""

    def __init__(self, group: Group) -> None:
        self.collectives = self._group = group

    def note_graphs(self, forward_pass: ForwardPass) -> None:
        self._group.graph_owners.add(forward_pass)

    def share(self, tensor: Tensor) -> Tensor:
        tensor = tensor.cpu().contiguous()
        self._group.broadcast(tensor.view(-1).view(torch.uint8))
        return tensor


class Leader(_Rank):
    """The first rank."""

    def __init__(self, group: Group, processes: RankProcesses | None) -> None:
        """`processes` are the other ranks, unless torchrun started them."""
        super().__init__(group)
        self._processes = processes
        self._failure: str | None = None
        if processes:
            processes.on_failure(group.abort)
        # This also runs if the engine is dropped, or the program ends, without `close`.
        self._end_ranks = weakref.finalize(self, _end_ranks, group, processes)

    @property
    def failure(self) -> str | None:
        if self._failure is None and self._processes:
            return self._processes.failure
        return self._failure

    def announce(self, runner_index: int, batch: Batch) -> None:
        message = StepMessage.of(runner_index, batch)
        self._group.broadcast_bytes(msgspec.msgpack.encode(message))
        _broadcast_fields(self._group, batch, message.from_device)

    def broadcast(self, command: bytes) -> None:
        self._group.broadcast_bytes(command)

    def step_failed(self, error: BaseException) -> str:
        """Ends the ranks, since they may have stopped at different collectives."""
        if self._processes and isinstance(error, RuntimeError):
            # A rank's last words are a better reason than a broken connection.
            self._processes.failed.wait(_SECONDS_FOR_A_REASON)
        failure = self.failure or f"a tensor-parallel rank failed or was lost: {describe(error)}"
        self._failure = failure
        if self._end_ranks.detach():  # they would not hear a dismissal
            _end_ranks(self._group, self._processes, dismiss=False)
        return failure

    def close(self) -> None:
        self._end_ranks()


def _broadcast_fields(group: Group, batch: Batch, names: tuple[str, ...]) -> None:
    tensors = batch.tensors()
    for name in names:
        group.broadcast(tensors[name])


def _end_ranks(group: Group, processes: RankProcesses | None, dismiss: bool = True) -> None:
    if processes:
        processes.stop()
    elif dismiss:
        with contextlib.suppress(RuntimeError):  # they have gone already
            group.broadcast_bytes(_DISMISSAL)
    group.close()


def follow(config: EngineConfig, group: Group) -> None:
    """Loads this rank's shard, and runs the first rank's steps until it is dismissed."""
    logging.getLogger("microengine").setLevel(logging.ERROR)  # the first rank says the same
    with contextlib.closing(group):
        worker = Worker(start(config, _Rank(group)))
        decoder = msgspec.msgpack.Decoder(StepMessage | _Command)
        for content in iter(group.broadcast_bytes, _DISMISSAL):
            message = decoder.decode(content)
            if not isinstance(message, StepMessage):
                message.apply(worker, {})
                continue
            runner = worker.runners[message.runner_index]
            batch = upload_batch(message.host_batch(), runner.placement.device)
            _broadcast_fields(group, batch, message.from_device)
            runner.forward(batch)
