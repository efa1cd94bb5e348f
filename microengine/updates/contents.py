"""Treats a model's cache and weights as bytes, so that another process can take or compare them."""

import hashlib
from collections import defaultdict

import numpy
import torch
from torch import Tensor

from microengine_kernels.refill import tensors_in

from ..models.cache import SequenceState
from ..worker.ranks import Ranks
from ..worker.worker import Worker
from .orders import Kind


class Contents:
    """If the model is split, every rank must call each method at the same time.

    A draft model's cache is left out, and so is an MTP head's own: they fill theirs as they draft.
    """

    def __init__(self, worker: Worker, ranks: Ranks) -> None:
        self._model = worker.model
        self._ranks = ranks
        self._shard = ranks.collectives.shard
        self._layers: dict[Kind, list[Tensor]] = defaultdict(list)  # each is [places, bytes]

        cache = worker.cache
        for spec in worker.model.cache_specs:
            kind: Kind = "windows" if spec in cache.windowed else "blocks"
            if isinstance(spec, SequenceState):
                kind = "states"
                width = spec.sequence_bytes
            else:
                width = cache.block_size * spec.token_bytes
            (memory,) = tensors_in(cache.memory[spec])
            flat = memory.view(-1).view(torch.uint8)
            self._layers[kind].append(flat[: len(flat) // width * width].view(-1, width))

    def place_bytes(self, kind: Kind) -> int:
        """Returns the size of one place, over all layers and ranks."""
        return self._shard.size * sum(layer.shape[1] for layer in self._layers[kind])

    def copy_out(self, kind: Kind, places: list[int]) -> Tensor:
        """Returns the bytes of some places, on the host: by rank, then by layer, then by place."""
        size = len(places) * self.place_bytes(kind) // self._shard.size
        own = torch.empty(size, dtype=torch.uint8, device="cpu")
        for layer, rows in self._beside_layers(kind, own, len(places)):
            if layer.is_cpu:  # torch would start threads, which spin against the step's
                numpy.take(layer.numpy(), places, axis=0, out=rows.numpy(), mode="clip")
            else:
                rows.copy_(layer[places])
        if self._shard.size == 1:
            return own
        return torch.cat(self._ranks.collectives.all_gather(own))

    def copy_in(self, kind: Kind, places: list[int], content: Tensor | None) -> None:
        """Writes what `copy_out` gave. Only the first rank has the `content`."""
        if content is None:
            size = len(places) * self.place_bytes(kind)
            content = torch.empty(size, dtype=torch.uint8, device="cpu")
        own = self._ranks.share(content).view(self._shard.size, -1)[self._shard.rank]
        for layer, rows in self._beside_layers(kind, own, len(places)):
            if layer.is_cpu:
                layer.numpy()[places] = rows.numpy()
            else:
                layer[places] = rows.to(layer.device)

    def hash_weights(self) -> str:
        """Returns a digest of the weights as they are packed, on all ranks."""
        inventory = self._model.inventory
        assert inventory
        digest = hashlib.sha256(repr(inventory.constants).encode())
        for tensor in tensors_in(inventory.made):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        own = torch.tensor(list(digest.digest()), dtype=torch.uint8, device="cpu")
        of_all = torch.cat(self._ranks.collectives.all_gather(own))
        return hashlib.sha256(bytes(of_all.tolist())).hexdigest()

    def _beside_layers(
        self, kind: Kind, content: Tensor, num_places: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Pairs each layer with its rows of one rank's `content`."""
        layers = self._layers[kind]
        parts = content.split([num_places * layer.shape[1] for layer in layers])
        return list(zip(layers, (part.view(num_places, -1) for part in parts), strict=True))
