"""Carries out orders on one rank."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from microengine_kernels.refill import bulk_of, tensors_in

from ..lora.lora import Lora
from ..models.mtp import MtpHead
from ..worker.memory import release_unused_memory
from ..worker.startup import Started
from .contents import Contents
from .memory import Loan, lend
from .orders import (
    AddLora,
    CopyIn,
    CopyOut,
    HashWeights,
    Order,
    RemoveLora,
    Rewrite,
    Sleep,
    Tag,
    Wake,
)
from .survey import Survey
from .weights import Weights


class Upkeep:
    """One rank's models and cache, as the things that can be changed. No step may be in flight."""

    def __init__(self, started: Started) -> None:
        self._ranks = started.ranks
        self._worker = started.worker
        self._workers = list(filter(None, [started.worker, started.draft_worker]))
        self._device = started.worker.placement.device
        heads = [each.model for each in self._workers if isinstance(each.model, MtpHead)]
        self.weights = Weights([started.worker.model, *heads])
        self.loans: dict[Tag, Loan] = {}  # the parts that are asleep
        self.dropped: dict[object, str] = {}  # the places that await new weights, and their names

    @functools.cached_property
    def contents(self) -> Contents:
        return Contents(self._worker, self._ranks)

    def lead(self, order: Order, tensors: Mapping[str, Tensor] | None = None) -> Any:
        """Carries out an order, and has the other ranks do the same."""
        self._ranks.tell(msgspec.msgpack.encode(order))
        return self.follow(order, tensors)

    def follow(self, order: Order, tensors: Mapping[str, Tensor] | None = None) -> Any:
        """Only the first rank has the `tensors` of a `Rewrite`, or the "content" of a `CopyIn`."""
        tensors = tensors or {}
        match order:
            case AddLora():
                self._worker.add_lora(order.slot, Lora.from_bytes(order.content))
            case RemoveLora():
                self._worker.remove_lora(order.slot)
            case Rewrite():
                self._rewrite(order, tensors)
            case Sleep():
                self._sleep(order)
            case Wake():
                self._wake(order)
            case HashWeights():
                return self.contents.hash_weights()
            case CopyOut():
                return self.contents.copy_out(order.kind, order.places)
            case CopyIn():
                self.contents.copy_in(order.kind, order.places, tensors.get("content"))
        return None

    def _rewrite(self, order: Rewrite, tensors: Mapping[str, Tensor]) -> None:
        survey = self.weights.survey_for(order.dtypes)
        self.weights.write(survey, self._on_every_rank(order, survey, tensors))
        for name in order.dtypes:
            for place in survey.places.get(name, ()):
                self.dropped.pop(place.key, None)

    def _on_every_rank(
        self, order: Rewrite, survey: Survey, tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        for name, dtype in order.dtypes.items():
            tensor = tensors.get(name)
            if tensor is None:
                tensor = torch.empty(survey.shapes[name], dtype=getattr(torch, dtype), device="cpu")
            yield name, self._ranks.share(tensor)

    def _sleep(self, order: Sleep) -> None:
        if self._device.type != "cpu":
            for worker in self._workers:
                worker.drop_graphs()
        if "weights" not in self.loans:
            dropped = self._drop_matrices() if order.drops_weights else []
            inventories = [worker.model.inventory for worker in self._workers]
            everything = tensors_in([inventory.made for inventory in inventories if inventory])
            saved = list(set(everything).difference(dropped))
            self.loans["weights"] = lend(self._device, dropped, saved)
        if "kv_cache" not in self.loans:
            caches = tensors_in(list(self._worker.cache.memory.values()))
            self.loans["kv_cache"] = lend(self._device, caches)
        release_unused_memory(self._device)

    def _drop_matrices(self) -> list[Tensor]:
        """Notes that the decoder's matrices must be given again, and returns their tensors."""
        survey = self.weights.as_loaded()
        matrices = {}
        for name in survey.of_decoder:
            for place in survey.places.get(name, ()):
                self.dropped[place.key] = name
                matrices[id(place.target.packed)] = place.target.packed
        return [tensor for matrix in matrices.values() for tensor in bulk_of(matrix)]

    def _wake(self, order: Wake) -> None:
        for tag in order.tags:
            self.loans[tag].take_back()
            if len(self.loans) == 1 and self._device.type != "cpu":
                for worker in self._workers:
                    worker.record_graphs()  # the old ones held the old addresses
            del self.loans[tag]
