"""Treats a model's cache as bytes, so that another process can take it."""

from collections import defaultdict

import torch
from torch import Tensor

from microengine_kernels.refill import tensors_in

from ..control.worker import Tensors, Worker, WorkerCommand
from ..models.cache import SequenceState
from .messages import BlockKind


class ReadBlocks(WorkerCommand, frozen=True):
    kind: BlockKind
    blocks: list[int]

    def apply(self, worker: Worker, tensors: Tensors) -> Tensor:
        return BlockCopier(worker).read_blocks(self.kind, self.blocks)


class WriteBlocks(WorkerCommand, frozen=True):
    kind: BlockKind
    blocks: list[int]

    def apply(self, worker: Worker, tensors: Tensors) -> None:
        BlockCopier(worker).write_blocks(self.kind, self.blocks, tensors.get("content"))


class BlockCopier:
    """If the model is split, every rank must call each method at the same time.

    A draft model's cache is left out, and so is an MTP head's own: they fill theirs as they draft.
    """

    def __init__(self, worker: Worker) -> None:
        self._ranks = worker.ranks
        self._shard = worker.ranks.collectives.shard
        self._layers: dict[BlockKind, list[Tensor]] = defaultdict(list)  # each is [blocks, bytes]

        cache = worker.runner.cache
        for spec in worker.runner.model.cache_specs:
            kind: BlockKind = "windows" if spec in cache.windowed else "blocks"
            if isinstance(spec, SequenceState):
                kind = "states"
                width = spec.sequence_bytes
            else:
                width = cache.block_size * spec.token_bytes
            (memory,) = tensors_in(cache.memory[spec])
            flat = memory.view(-1).view(torch.uint8)
            self._layers[kind].append(flat[: len(flat) // width * width].view(-1, width))

    def block_bytes(self, kind: BlockKind) -> int:
        """Returns the size of one block, over all layers and ranks."""
        return self._shard.size * sum(layer.shape[1] for layer in self._layers[kind])

    def read_blocks(self, kind: BlockKind, blocks: list[int]) -> Tensor:
        """Returns `[blocks, bytes]` on the host. A block's bytes go by rank, and then by layer."""
        size = self.block_bytes(kind) // self._shard.size
        own = torch.empty(len(blocks), size, dtype=torch.uint8, device="cpu")
        for layer, rows in self._beside_layers(kind, own):
            if layer.is_cpu:  # torch would start threads, which spin against the step's
                rows.numpy()[:] = layer.numpy()[blocks]
            else:
                rows.copy_(layer[blocks])
        if self._shard.size == 1:
            return own
        return torch.cat(self._ranks.collectives.all_gather(own), dim=1)

    def write_blocks(self, kind: BlockKind, blocks: list[int], content: Tensor | None) -> None:
        """Writes what `read_blocks` gave. Only the first rank has the `content`."""
        if content is None:
            size = len(blocks) * self.block_bytes(kind)
            content = torch.empty(size, dtype=torch.uint8, device="cpu")
        by_rank = self._ranks.share(content.view(-1)).view(len(blocks), self._shard.size, -1)
        for layer, rows in self._beside_layers(kind, by_rank[:, self._shard.rank]):
            if layer.is_cpu:
                layer.numpy()[blocks] = rows.numpy()
            else:
                layer[blocks] = rows.to(layer.device)

    def _beside_layers(self, kind: BlockKind, content: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pairs each layer with its columns of one rank's `content`."""
        layers = self._layers[kind]
        parts = content.split([layer.shape[1] for layer in layers], dim=1)
        return list(zip(layers, parts, strict=True))
