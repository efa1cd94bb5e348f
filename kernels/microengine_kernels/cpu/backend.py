"""The C++ backend: its weight and cache layouts, and single ops for the adapter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..int8 import quantize
from ..interface import Attender, Batch, Ops
from ..reference.backend import no_rotation
from .native import CpuKernels, address
from .pages import Arena, reserve
from .recording import Buffer, PackedMatrix, PagedCache, Replay, step_fields

_SMALL_PAGED_CACHE = 1 << 20  # bytes of each layer, so that one short request takes little memory


class CpuBackend:
    device = torch.device("cpu")

    def __init__(self, kernels: CpuKernels, int8: bool = False) -> None:
        self.name, self.int8 = kernels.instruction_set, int8
        self._kernels = kernels
        self._arena = Arena()
        self._single_op = kernels.module.Program(2**31 - 1, 2**31 - 1)

    def pack(
        self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False
    ) -> PackedMatrix:
        module, inputs, channels = (
            self._kernels.module,
            weights[0].shape[1],
            sum(len(weight) for weight in weights),
        )
        if any(weight.shape[1] != inputs for weight in weights):
            raise ValueError("the parts of a matrix must have the same number of inputs")
        dtype = torch.int8 if self.int8 else weights[0].dtype
        layout = module.Matrix(
            self._kernels.dtypes[dtype], channels // 2 if gated else channels, inputs, gated
        )

        columns = layout.panels() * module.PANEL

        def by_column(values: Tensor) -> Tensor:
            ordered = torch.zeros(columns, dtype=torch.float32)
            places = (
                [layout.column(channel) for channel in range(channels)]
                if gated
                else slice(channels)
            )
            ordered[places] = values.float()
            return ordered

        scales: Tensor | None
        if self.int8:
            weights, parts = zip(*map(quantize, weights), strict=True)
            scales = by_column(torch.cat(parts))
        else:  # `fill` works them out, if they are needed
            scales = torch.zeros(columns, dtype=torch.float32) if layout.integer_sums() else None
        memory, first = self._arena.take(layout.bytes()), 0
        layout.place(memory.data_ptr(), address(scales, torch.float32))
        for weight in weights:
            layout.fill(first, address(weight, dtype), len(weight))
            first += len(weight)
        return PackedMatrix(layout, memory, None if bias is None else by_column(bias), scales)

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        # float16 is 8 times finer, but bfloat16 dot products double the speed of attention.
        return (
            torch.bfloat16
            if weights == torch.bfloat16 and self._kernels.module.HAS_BFLOAT_DOT
            else torch.float16
        )

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> PagedCache:
        module = self._kernels.module
        elements = blocks * block_size * 2 * kv_heads * head_dim + module.CACHE_SLACK
        memory = reserve(elements * dtype.itemsize, huge_from=_SMALL_PAGED_CACHE).view(dtype)
        layout = module.KVCache(
            memory.data_ptr(), self._kernels.dtypes[dtype], blocks, kv_heads, block_size, head_dim
        )
        return PagedCache(layout, memory, kv_heads * head_dim)

    def multiply(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """`x @ matrix.T` in float32, at once and not as part of a recording."""
        x, layout = x.float().contiguous(), matrix.layout
        if x.shape[1] != layout.inputs:
            raise ValueError(f"a matrix with {layout.inputs} inputs cannot take width {x.shape[1]}")
        out, rows = self._output(x.shape[0], layout.outputs)
        self._single_op.linear(
            rows, self._rows(x), layout, address(matrix.bias, torch.float32), 0, 0.0, False
        )
        self._single_op.run(self._kernels.pool, 0, self._single_op.size(), x.shape[0], *[0] * 12)
        return out

    def attender(self, batch: Batch) -> Attender:
        step = step_fields(batch)
        rotary = functools.cache(lambda width: no_rotation(1, width, self.device).expand(2, -1))

        def attend(
            qkv: Tensor, cache: PagedCache, head_dim: int, window: int | None, softcap: float | None
        ) -> Tensor:
            if softcap:
                raise ValueError("the C++ attention has no softcap")
            qkv = qkv.float().contiguous()
            out, rows = self._output(qkv.shape[0], qkv.shape[1] - 2 * cache.kv_width)
            self._single_op.attention(
                rows,
                self._rows(qkv),
                self._rows(rotary(head_dim)),
                cache.layout,
                0,
                0,
                0.0,
                window or 0,
            )
            self._single_op.run(self._kernels.pool, 0, self._single_op.size(), *step)
            return out

        return attend

    def _rows(self, x: Tensor) -> Any:
        return self._kernels.module.Rows(x.data_ptr(), x.shape[1], x.stride(0), False)

    def _output(self, count: int, width: int) -> tuple[Tensor, Any]:
        """Also starts a new single op."""
        self._single_op.clear()
        padded = width + -width % self._kernels.module.ROW_PADDING
        out = torch.empty(count, padded, dtype=torch.float32, device=self.device)[:, :width]
        return out, self._rows(out)

    def compile(self, forward: Callable[[Ops], Buffer]) -> Callable[[Batch], Tensor]:
        return Replay(self._kernels, forward)
