"""The commands that write new weights, and that offload and restore an engine's memory."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor

from microengine_kernels.refill import bulk_of, tensors_in

from ..models.weight_map import WeightMap
from ..startup.memory import release_unused_memory
from .offload import Offload
from .worker import Tensors, Worker, WorkerCommand

Tag = Literal["weights", "kv_cache"]  # the two parts of an engine's memory
TAGS: tuple[Tag, ...] = ("weights", "kv_cache")


class Rewrite(WorkerCommand, frozen=True):
    dtypes: dict[str, str]  # by each tensor's name

    def apply(self, worker: Worker, tensors: Tensors) -> None:
        weight_map = worker.weights.map_for(self.dtypes)
        worker.weights.write(weight_map, self._on_every_rank(worker, weight_map, tensors))
        for name in self.dtypes:
            for destination in weight_map.destinations.get(name, ()):
                worker.dropped.pop(destination.key, None)

    def _on_every_rank(
        self, worker: Worker, weight_map: WeightMap, tensors: Tensors
    ) -> Iterator[tuple[str, Tensor]]:
        for name, dtype in self.dtypes.items():
            tensor = tensors.get(name)
            if tensor is None:
                shape = weight_map.shapes[name]
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            yield name, worker.ranks.share(tensor)


class Sleep(WorkerCommand, frozen=True):
    drops_weights: bool

    def apply(self, worker: Worker, tensors: Tensors) -> None:
        device = worker.runner.placement.device
        if device.type != "cpu":  # the memory that graphs point to is about to move
            for runner in worker.runners:
                for forward_pass in runner.passes:
                    forward_pass.graphs = None
        weights = worker.offloaded.setdefault("weights", Offload())
        if self.drops_weights:
            weights.drop(_drop_matrices(worker))
        inventories = [runner.model.inventory for runner in worker.runners]
        weights.save(tensors_in([inventory.made for inventory in inventories if inventory]))
        caches = tensors_in(list(worker.runner.cache.memory.values()))
        worker.offloaded.setdefault("kv_cache", Offload()).drop(caches)
        release_unused_memory(device)


class Wake(WorkerCommand, frozen=True):
    can_retry: ClassVar[bool] = True
    tags: tuple[str, ...]

    def apply(self, worker: Worker, tensors: Tensors) -> None:
        for tag in self.tags:
            worker.offloaded[tag].restore()
            if len(worker.offloaded) == 1 and worker.runner.placement.device.type != "cpu":
                for runner in worker.runners:
                    for forward_pass in runner.passes:
                        runner.record_graphs(forward_pass)
            del worker.offloaded[tag]


def _drop_matrices(worker: Worker) -> list[Tensor]:
    """Notes that the decoder's matrices must be given again, and returns their tensors."""
    weight_map = worker.weights.as_loaded()
    matrices = {}
    for name in weight_map.of_decoder:
        for destination in weight_map.destinations.get(name, ()):
            worker.dropped[destination.key] = name
            matrices[id(destination.target.packed)] = destination.target.packed
    return [tensor for matrix in matrices.values() for tensor in bulk_of(matrix)]
