"""The CUDA backend: cuBLAS matmuls with Triton kernels between them, on the reference's layouts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..formats import Weight
from ..interface import AllReduce, Attender, Batch, Norm, Ops
from ..reference.backend import DenseMatrix, ReferenceBackend, ReferenceOps, attend_without_rotation
from . import launching_on
from .attention import attend
from .rowwise import add_norm, rope_and_cache, silu_gate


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
    return _Residual(stream=_as_tensor(residual).float(), delta=delta)


def _rms_norm(x: _Activation, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Returns the norm of `x`. The same kernel does any addition that is waiting."""
    if not isinstance(x, _Residual):
        return add_norm(x.float(), None, norm, dtype)
    normalized = add_norm(x.stream, x.delta, norm, dtype)
    x.delta = None
    return normalized


class _TritonOps:
    """Implements `Ops` with cuBLAS and Triton, for one batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._reference = ReferenceOps(batch)  # for ops that run once a step, and need no kernel

    def embed(self, table: DenseMatrix) -> Tensor:
        return self._reference.embed(table)

    def rotary(self, frequencies: Tensor, scale: float) -> Tensor:
        return self._reference.rotary(frequencies, scale)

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

        y = functional.linear(_as_tensor(x).to(matrix.dtype), matrix.weight, matrix.bias)
        if matrix.gated:
            y = silu_gate(y)
        return _add_later(add_to, y)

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
        rope_and_cache(qkv, rotary, cache, paging.slot_mapping, qk_norm)
        return attend(qkv, cache, paging, window, softcap)

    def select_outputs(self, x: _Activation) -> Tensor:
        return _as_tensor(x).index_select(0, self._batch.output_rows)

    def reduce(
        self, x: Tensor, all_reduce: AllReduce, add_to: _Activation | None = None
    ) -> _Activation:
        return _add_later(add_to, all_reduce(x))


class TritonBackend(ReferenceBackend):
    """Implements `Backend` for CUDA cards."""

    name = "triton"

    def __init__(self, device: torch.device, exact: bool = True) -> None:
        super().__init__(device)
        self.exact = exact

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> DenseMatrix:
        matrix = super().pack(weights, bias, gated=gated)
        if matrix.bias is None:
            return matrix
        # The matmul adds the bias, and takes it only in the weights' type.
        return matrix._replace(bias=matrix.bias.to(matrix.dtype))

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        if weights == torch.bfloat16:
            return torch.bfloat16
        return torch.float16

    def attender(self, batch: Batch) -> Attender:
        return functools.partial(attend_without_rotation, _TritonOps(batch).attention)

    def _run(self, forward: Callable[[Ops], Tensor], batch: Batch) -> Tensor:
        with launching_on(self.device):
            return _as_tensor(forward(_TritonOps(batch)))
