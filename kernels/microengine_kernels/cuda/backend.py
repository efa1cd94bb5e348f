"""The CUDA backend: Triton kernels, with our exact matmul or else that of cuBLAS."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
import triton
from torch import Tensor

from ..formats import Weight
from ..interface import Batch, Loras, Ops, Projection
from ..reference.backend import ReferenceBackend, ReferenceOps
from ..reference.matrices import RowMatrix
from . import launching_on
from .fallback import ROW_BY_ROW, Comparison, MixedOps
from .loras import TritonLoras
from .ops import TritonOps, as_tensor
from .stack import with_channels_last
from .tile_table import TileTable
from .tiles import Shape


class TritonBackend(ReferenceBackend):
    """Implements `Backend` for CUDA GPUs. The layouts are the reference's, so any op can be."""

    name = "triton"

    def __init__(self, device: torch.device, exact: bool = True) -> None:
        super().__init__(device)
        self.exact = exact
        self.tiles = TileTable(device)
        self.has_own_matmul = exact
        # The start-up check sets these two. If tall tiles round differently, the first stays set.
        self.tile_rows: int | None = None
        self.comparison: Comparison | None = None

    @property
    def arithmetic(self) -> str:
        return (
            f"{super().arithmetic}, {triton.__version__}, {[*self.on_reference]}, {self.tile_rows}"
        )

    def fall_back(self, op: str, reason: str) -> None:
        self.on_reference[op] = reason
        self.exact &= op in ROW_BY_ROW

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> list[RowMatrix]:
        parts = super().pack(weights, bias, gated=gated)
        for part in parts:
            if self.has_own_matmul and not part.is_quantized:
                with launching_on(self.device):
                    self.tiles.add(Shape.of(part))
        return list(map(with_channels_last, parts))

    def pack_stack(self, projections: Iterable[Projection], *, gated: bool = False) -> RowMatrix:
        return with_channels_last(super().pack_stack(projections, gated=gated))

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        if weights == torch.bfloat16:
            return torch.bfloat16
        return torch.float16

    def new_loras(self) -> Loras:
        return TritonLoras()

    def _run(self, forward: Callable[[Ops], Tensor], loras: Loras | None, batch: Batch) -> Tensor:
        with launching_on(self.device):
            return as_tensor(super()._run(forward, loras, batch))

    def _ops(self, batch: Batch, loras: Loras | None = None) -> Ops:
        references = ReferenceOps(batch, self._most_drafts, loras)
        tiles = self.tiles if self.has_own_matmul else None
        kernels = TritonOps(batch, references, tiles, self.tile_rows, loras)
        if not (self.on_reference or self.comparison):
            return kernels
        mixed = MixedOps(kernels, references, self.on_reference, self.comparison, bool(loras))
        return cast(Ops, mixed)
