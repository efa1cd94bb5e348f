"""The CUDA backend: Triton kernels, with our exact matmul or else that of cuBLAS."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..formats import Weight
from ..interface import Attender, Batch, Loras, Ops, Projection
from ..reference.backend import ReferenceBackend, attend_without_rotation
from ..reference.matrices import RowMatrix
from . import launching_on
from .loras import TritonLoras
from .ops import TritonOps, as_tensor
from .tile_table import TileTable
from .tiles import Shape


def _interleaved(matrix: RowMatrix) -> RowMatrix:
    """Returns a gated matrix with its gate and up channels in turn, and any other as it is."""
    if not matrix.gated:
        return matrix
    order = torch.arange(len(matrix.stored), device=matrix.stored.device).view(2, -1).T.flatten()
    return matrix.select(order)


class TritonBackend(ReferenceBackend):
    """Implements `Backend` for CUDA GPUs.

    The layouts are the reference's, except that our matmuls interleave gate and up channels.
    """

    name = "triton"

    def __init__(self, device: torch.device, exact: bool = True) -> None:
        super().__init__(device)
        self.exact = exact
        self.tiles = TileTable(device)
        self._short_tiles = False

    def use_short_tiles(self) -> None:
        """Gives attention and experts their short tiles, for a GPU on which tall ones differ."""
        self._short_tiles = True

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> list[RowMatrix]:
        return list(map(self._adapted, super().pack(weights, bias, gated=gated)))

    def pack_stack(self, projections: Iterable[Projection], *, gated: bool = False) -> RowMatrix:
        matrices = (RowMatrix.parts_of(*each, gated, self.device) for each in projections)
        return RowMatrix.stack([_interleaved(whole) for (whole,) in matrices])

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        if weights == torch.bfloat16:
            return torch.bfloat16
        return torch.float16

    def attender(self, batch: Batch) -> Attender:
        return functools.partial(attend_without_rotation, self._ops(batch).attention)

    def new_loras(self) -> Loras:
        return TritonLoras(interleaves=self.exact)

    def _adapted(self, matrix: RowMatrix) -> RowMatrix:
        """Returns a matrix in the layout of the matmul that will take it."""
        if not self.exact:
            if matrix.bias is None:
                return matrix
            # cuBLAS takes the bias only in the weights' type.
            return matrix._replace(bias=matrix.bias.to(matrix.dtype))
        if not matrix.is_quantized:
            with launching_on(self.device):
                self.tiles.add(Shape.of(matrix))
        return _interleaved(matrix)

    def _run(self, forward: Callable[[Ops], Tensor], loras: Loras | None, batch: Batch) -> Tensor:
        with launching_on(self.device):
            return as_tensor(forward(self._ops(batch, loras)))

    def _ops(self, batch: Batch, loras: Loras | None = None) -> TritonOps:
        return TritonOps(batch, self.tiles if self.exact else None, self._short_tiles, loras)
