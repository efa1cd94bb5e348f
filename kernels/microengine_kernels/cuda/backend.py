"""The CUDA backend: cuBLAS matmuls with Triton kernels between them, on the reference's layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Attender, Batch, Norm, Ops, Total
from ..reference.backend import DenseMatrix, ReferenceBackend, ReferenceOps, attender_of
from . import launching_on
from .attention import attend
from .rowwise import add_norm, rope_and_cache, silu_gate


@dataclass
class _Residual:
    """The float32 stream, and a term that the next norm adds to it."""

    stream: Tensor
    delta: Tensor | None = None


def _settled(x: Tensor | _Residual) -> Tensor:
    if not isinstance(x, _Residual):
        return x
    if x.delta is not None:
        x.stream, x.delta = x.stream + x.delta, None
    return x.stream


class _TritonOps:
    def __init__(self, batch: Batch) -> None:
        self._batch, reference = batch, ReferenceOps(batch)
        self.embed, self.rotary = (
            reference.embed,
            reference.rotary,
        )  # once a step, so they need no kernel

    def linear(
        self,
        x: Tensor | _Residual,
        matrix: DenseMatrix,
        *,
        norm: Norm | None = None,
        add_to: Tensor | _Residual | None = None,
    ) -> Tensor | _Residual:
        if norm is None:
            inputs = _settled(x).to(matrix.dtype)
        else:
            x = x if isinstance(x, _Residual) else _Residual(x.float())
            inputs, x.delta = add_norm(x.stream, x.delta, norm, matrix.dtype), None
        y = functional.linear(inputs, matrix.weight, matrix.bias)
        if matrix.gated:
            y = silu_gate(y)
        return y if add_to is None else _Residual(_settled(add_to).float(), y)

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
        rope_and_cache(qkv, rotary, cache, self._batch.attention.slot_mapping, qk_norm)
        return attend(qkv, cache, self._batch.attention, window, softcap)

    def select_outputs(self, x: Tensor | _Residual) -> Tensor:
        return _settled(x).index_select(0, self._batch.output_rows)

    def reduce(
        self, x: Tensor, total: Total, add_to: Tensor | _Residual | None = None
    ) -> Tensor | _Residual:
        return total(x) if add_to is None else _Residual(_settled(add_to).float(), total(x))


class TritonBackend(ReferenceBackend):
    name = "triton"

    def pack(
        self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False
    ) -> DenseMatrix:
        matrix = super().pack(weights, bias, gated=gated)
        return matrix if matrix.bias is None else matrix._replace(bias=matrix.bias.to(matrix.dtype))

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if weights == torch.bfloat16 else torch.float16

    def attender(self, batch: Batch) -> Attender:
        return attender_of(_TritonOps(batch))

    def compile(self, forward: Callable[[Ops], Tensor]) -> Callable[[Batch], Tensor]:
        def run(batch: Batch) -> Tensor:
            with launching_on(self.device):
                return _settled(forward(_TritonOps(batch)))

        return run
