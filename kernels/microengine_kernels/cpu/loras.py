"""LoRA adapters in the layout of csrc/lora.h."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..loras import Factors, LoraTable, LoraTerm, places_of
from .layouts import Columns, PackedMatrix, floats, ints
from .native import CpuKernels, NativeObject, address
from .pages import Arena


class CpuPartLoras:
    """Implements `PartLoras`. A recorded op reads `layout`, and so sees every later change."""

    def __init__(self, kernels: CpuKernels, part: PackedMatrix, arenas: dict[int, Arena]) -> None:
        self.layout: NativeObject = kernels.module.LoraSlots()
        self._kernels = kernels
        self._arenas = arenas
        self._num_channels = _count_channels(part)
        self._columns = Columns(kernels.module.PANEL, part.layout)
        self._lanes: int = kernels.module.PANEL // 2
        self._kept_alive: dict[int, list[Tensor]] = {}  # by entry

    def put(self, entry: int, terms: Sequence[LoraTerm], slot: int) -> bool:
        factors = Factors.join(terms, self._num_channels, self._kernels.module.RANKS_AT_ONCE)
        ranks = len(factors.down)
        starts, depth = self._ranks_read(terms, ranks)

        arena = self._arenas[slot]
        down = arena.copy(_in_pairs(self._down_by_vector(factors.down)))
        up = arena.copy(_in_pairs(self._up_by_vector(factors.up, starts, depth)))
        self.layout.put(
            slot=entry,
            dtype=self._kernels.dtypes[down.dtype],
            ranks=ranks,
            down=address(down, down.dtype),
            scales=floats(factors.scales),
            depth=depth,
            starts=ints(starts),
            up=address(up, down.dtype),
        )
        self._kept_alive[entry] = [down, factors.scales, starts, up]
        return False

    def clear(self, entry: int) -> None:
        if entry in self._kept_alive:
            self.layout.clear(entry)
            del self._kept_alive[entry]

    def _ranks_read(self, terms: Sequence[LoraTerm], ranks: int) -> tuple[Tensor, int]:
        """Returns the first rank that each vector of columns reads, and how many they all read.

        A vector reads only the ranks of the terms that reach it, so the zeros of `up` cost nothing.
        """
        bounds = terms[0].up.new_zeros(self._num_channels, 2, dtype=torch.int32)
        for _, channels, own_ranks in places_of(terms):
            bounds[channels, 0] = own_ranks.start
            bounds[channels, 1] = own_ranks.stop
        firsts, ends = self._columns.arrange(bounds).view(-1, self._lanes, 2).unbind(2)
        starts = firsts.masked_fill(ends == 0, ranks).amin(1)  # an end of 0 means no term
        depth = 2 * math.ceil(int((ends.amax(1) - starts).max()) / 2)
        return starts.clamp(max=ranks - depth), depth

    def _down_by_vector(self, down: Tensor) -> Tensor:
        """Returns `[set of ranks, vector of inputs, rank, lane]`."""
        padded = functional.pad(down, (0, -down.shape[1] % self._lanes))
        sets = padded.unflatten(0, (-1, self._kernels.module.RANKS_AT_ONCE))
        by_vector: Tensor = sets.unflatten(2, (-1, self._lanes)).transpose(1, 2)
        return by_vector

    def _up_by_vector(self, up: Tensor, starts: Tensor, depth: int) -> Tensor:
        """Returns `[panel, rank, vector of columns, lane]`, with only the ranks that are read."""
        ranks = starts.repeat_interleave(self._lanes)[:, None] + torch.arange(depth, device="cpu")
        by_column = self._columns.arrange(up).gather(1, ranks)
        return by_column.view(-1, 2, self._lanes, depth).permute(0, 3, 1, 2)


def _in_pairs(vectors: Tensor) -> Tensor:
    """Takes `[..., vector, lane]`. In bfloat16, it interleaves each two vectors' lanes."""
    if vectors.dtype != torch.bfloat16:
        return vectors
    interleaved: Tensor = vectors.unflatten(-2, (-1, 2)).mT
    return interleaved


def _count_channels(part: PackedMatrix) -> int:
    outputs: int = part.layout.outputs
    return 2 * outputs if part.layout.gated else outputs


class CpuLoras(LoraTable[CpuPartLoras]):
    """Each adapter has an arena of its own, so that removing it frees its memory."""

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._arenas: dict[int, Arena] = defaultdict(Arena)  # by slot

    def remove(self, slot: int) -> None:
        super().remove(slot)
        self._arenas.pop(slot, None)

    def _new_part(self, part: PackedMatrix) -> CpuPartLoras:
        return CpuPartLoras(self._kernels, part, self._arenas)

    def _shape_of(self, part: PackedMatrix) -> tuple[int, int]:
        return _count_channels(part), part.layout.inputs

    def _open_stack(self, stack: list[PackedMatrix]) -> tuple[PackedMatrix, int]:
        return stack[0], len(stack)
