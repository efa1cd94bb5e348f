"""The CUDA backend: Triton kernels, with our exact matmul or else that of cuBLAS."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..formats import Weight
from ..interface import AllReduce, Attender, Batch, Norm, Ops
from ..reference.backend import DenseMatrix, ReferenceBackend, attend_without_rotation
from . import launching_on, linear
from .attention import attend
from .chain import aligned
from .rowwise import add_norm, embed, rope_and_cache, rotary_table, silu_gate
from .tile_table import TileTable
from .tiles import Shape


@dataclass
class _Residual:
    """The float32 residual stream, and a term that has yet to be added to it.

    The addition waits so that the next norm's kernel can do it on the way.
    """

    stream: Tensor
    delta: Tensor | None = None


_Activation = Tensor | _Residual


def _as_tensor(x: _Activation) -> Tensor:
    """Returns the value of `x`, first doing any addition that is waiting."""
    if not isinstance(x, _Residual):
        return x
    if x.delta is not None:
        x.stream = x.stream + x.delta
        x.delta = None
    return x.stream


def _add_later(residual: _Activation | None, delta: Tensor) -> _Activation:
    """Returns `residual + delta` with the addition left waiting, or else just `delta`."""
    if residual is None:
        return delta
    return _Residual(stream=aligned(_as_tensor(residual).float()), delta=delta)


def _rms_norm(x: _Activation, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Returns the norm of `x`. The same kernel does any addition that is waiting."""
    if not isinstance(x, _Residual):
        return add_norm(aligned(x.float()), None, norm, dtype)
    normalized = add_norm(x.stream, x.delta, norm, dtype)
    x.delta = None
    return normalized


def _vendor_linear(x: Tensor, matrix: DenseMatrix) -> Tensor:
    y = functional.linear(x, matrix.weight, matrix.bias)
    if matrix.gated:
        return silu_gate(y)
    return y


def _interleave(halves: Tensor) -> Tensor:
    """Returns the rows of the first half in turn with those of the second."""
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


class _TritonOps:
    """Implements `Ops` for one batch. With no `tiles`, the matmuls are those of cuBLAS."""

    def __init__(self, batch: Batch, tiles: TileTable | None, uniform_attention: bool) -> None:
        self._batch = batch
        self._tiles = tiles
        self._uniform_attention = uniform_attention

    def embed(self, table: DenseMatrix) -> Tensor:
        batch = self._batch
        embeddings = embed(batch.token_ids, table.stored, table.scales)
        if batch.media_rows.shape[0]:
            embeddings.index_copy_(0, batch.media_rows.long(), batch.media)
        return embeddings

    def rotary(self, frequencies: Tensor, scale: float) -> Tensor:
        return rotary_table(self._batch.positions, frequencies, scale)

    def linear(
        self,
        x: _Activation,
        matrix: DenseMatrix,
        *,
        norm: Norm | None = None,
        add_to: _Activation | None = None,
    ) -> _Activation:
        if norm is not None:
            x = _rms_norm(x, norm, matrix.dtype)
        x = _as_tensor(x).to(matrix.dtype)
        if self._tiles is None:
            return _add_later(add_to, _vendor_linear(x, matrix))

        tile = self._tiles.tile(Shape.of(matrix), num_tokens=x.shape[0])
        if add_to is None or matrix.gated:
            y = linear.linear(x, matrix.weight, tile, bias=matrix.bias, gated=matrix.gated)
            return _add_later(add_to, y)
        residual = _as_tensor(add_to).float()
        return linear.linear(x, matrix.weight, tile, bias=matrix.bias, residual=residual)

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        paging = self._batch.attention
        qkv = aligned(qkv)
        rope_and_cache(qkv, rotary, cache, paging.slot_mapping, qk_norm)
        return attend(qkv, cache, paging, window, softcap, uniform_tiles=self._uniform_attention)

    def select_outputs(self, x: _Activation) -> Tensor:
        return _as_tensor(x).index_select(0, self._batch.output_rows)

    def reduce(
        self, x: Tensor, all_reduce: AllReduce, add_to: _Activation | None = None
    ) -> _Activation:
        return _add_later(add_to, all_reduce(x))


class TritonBackend(ReferenceBackend):
    """Implements `Backend` for CUDA cards.

    The layouts are the reference's, except that the exact matmul interleaves gate and up channels.
    """

    name = "triton"

    def __init__(self, device: torch.device, exact: bool = True) -> None:
        super().__init__(device)
        self.exact = exact
        self.tiles = TileTable(device)
        self._uniform_attention = False

    def use_one_attention_tile(self) -> None:
        """Gives prompts the short tile of decoding, for a card on which the tall one differs."""
        self._uniform_attention = True

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> DenseMatrix:
        matrix = super().pack(weights, bias, gated=gated)
        if not self.exact:
            if matrix.bias is None:
                return matrix
            # cuBLAS takes the bias only in the weights' type.
            return matrix._replace(bias=matrix.bias.to(matrix.dtype))

        if gated:
            matrix = matrix._replace(stored=_interleave(matrix.stored))
            if matrix.scales is not None:
                matrix = matrix._replace(scales=_interleave(matrix.scales))
            if matrix.bias is not None:
                matrix = matrix._replace(bias=_interleave(matrix.bias))
        with launching_on(self.device):
            self.tiles.add(Shape.of(matrix))
        return matrix

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        if weights == torch.bfloat16:
            return torch.bfloat16
        return torch.float16

    def attender(self, batch: Batch) -> Attender:
        return functools.partial(attend_without_rotation, self._ops(batch).attention)

    def _run(self, forward: Callable[[Ops], Tensor], batch: Batch) -> Tensor:
        with launching_on(self.device):
            return _as_tensor(forward(self._ops(batch)))

    def _ops(self, batch: Batch) -> _TritonOps:
        return _TritonOps(batch, self.tiles if self.exact else None, self._uniform_attention)
