"""The C++ backend: records a model's ops once, and replays them in one native call a step."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import Attender, Batch, Norm, Ops, Total
from .int8 import quantize
from .native import CpuKernels, address
from .pages import Arena, reserve
from .reference import no_rotation

_SMALL_PAGED_CACHE = 1 << 20  # bytes of each layer, so that one short request takes little memory


class _Matrix(NamedTuple):
    layout: Any
    memory: Tensor
    bias: Tensor | None  # in the layout's column order
    scales: Tensor | None


class _LayerCache(NamedTuple):
    layout: Any
    memory: Tensor
    kv_width: int


class _Activation:
    """A static buffer, which later ops may take once the model has dropped its last reference."""

    def __init__(self, module: Any, buffer: Tensor, width: int, outputs_only: bool, free: list[Tensor]) -> None:
        self.buffer, self.width, self.outputs_only, self._free = buffer, width, outputs_only, free
        self.rows = module.Rows(buffer.data_ptr(), width, buffer.stride(0), outputs_only)

    def __del__(self) -> None:
        self._free.append(self.buffer)


class _Pause(NamedTuple):
    """A sum over ranks, which torch computes after `at` ops."""

    at: int
    total: Total
    terms: Tensor
    add_to: Tensor | None
    outputs_only: bool

    def run(self, rows: int) -> None:
        total = self.total(self.terms[:rows])
        if self.add_to is None:
            self.terms[:rows] = total
        else:
            self.add_to[:rows] += total


class _Recorder:
    def __init__(self, module: Any, max_tokens: int, max_outputs: int) -> None:
        self.program = module.Program(max_tokens, max_outputs)
        self.max_tokens, self.max_outputs = max_tokens, max_outputs
        self.pauses: list[_Pause] = []
        self._module = module
        self._free: defaultdict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self._referenced: list[object] = []  # the program holds only their addresses

    def _new(self, width: int, outputs_only: bool = False) -> _Activation:
        free = self._free[width, outputs_only]
        if not free:
            rows = self.max_outputs if outputs_only else self.max_tokens
            # The extra line keeps the rows of a power-of-two width out of each other's cache sets.
            stride = width + -width % self._module.ROW_PADDING + 16
            free.append(reserve(rows * stride * 4).view(torch.float32).view(rows, stride))
            self._referenced.append(free[-1])
        return _Activation(self._module, free.pop(), width, outputs_only, free)

    def _floats(self, tensor: Tensor | None) -> int:
        self._referenced.append(tensor)
        return address(tensor, torch.float32)

    def embed(self, table: _Matrix) -> _Activation:
        out = self._new(table.layout.inputs)
        self._referenced.append(table)
        self.program.embed(out.rows, table.layout)
        return out

    def rotary(self, frequencies: Tensor, scale: float) -> _Activation:
        out = self._new(2 * len(frequencies))
        self.program.rotary(out.rows, self._floats(frequencies), scale)
        return out

    def linear(
        self, x: _Activation, matrix: _Matrix, *, norm: Norm | None = None, add_to: _Activation | None = None
    ) -> _Activation:
        layout = matrix.layout
        out = add_to or self._new(layout.outputs, x.outputs_only)
        if (x.width, out.width, out.outputs_only) != (layout.inputs, layout.outputs, x.outputs_only):
            raise ValueError(f"a {layout.outputs}x{layout.inputs} matrix cannot map width {x.width} to {out.width}")
        weight, eps = norm or (None, 0.0)
        self._referenced.append(matrix)
        self.program.linear(
            out.rows, x.rows, layout, self._floats(matrix.bias), self._floats(weight), eps, add_to is not None
        )
        return out

    def attention(
        self,
        qkv: _Activation,
        rotary: _Activation,
        cache: _LayerCache,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> _Activation:
        out = self._new(qkv.width - 2 * cache.kv_width)
        (query_norm, eps), (key_norm, _) = qk_norm or ((None, 0.0), (None, 0.0))
        norms = self._floats(query_norm), self._floats(key_norm)
        self._referenced.append(cache)
        self.program.attention(out.rows, qkv.rows, rotary.rows, cache.layout, *norms, eps, window or 0)
        return out

    def select_outputs(self, x: _Activation) -> _Activation:
        out = self._new(x.width, outputs_only=True)
        self.program.select_outputs(out.rows, x.rows)
        return out

    def reduce(self, x: _Activation, total: Total, add_to: _Activation | None = None) -> _Activation:
        target = None if add_to is None else add_to.buffer[:, : x.width]
        self.pauses.append(_Pause(self.program.size(), total, x.buffer[:, : x.width], target, x.outputs_only))
        return add_to or x


def _step(batch: Batch) -> tuple[int, ...]:
    """The fields of `Step` in csrc/op.h."""
    paging, rows = batch.attention, batch.output_rows
    indices = batch.token_ids, batch.positions, paging.slot_mapping, rows, paging.query_start_loc, paging.block_tables
    sizes = batch.token_ids.numel(), rows.numel(), *paging.block_tables.shape
    media = batch.media_rows.numel(), address(batch.media_rows, torch.int32), address(batch.media, torch.float32)
    return *sizes, *(address(tensor, torch.int32) for tensor in indices), *media


class _Replay:
    """Runs the recording, and records again on larger buffers when a batch outgrows them."""

    def __init__(self, kernels: CpuKernels, forward: Callable[[Ops], _Activation]) -> None:
        self._kernels, self._forward = kernels, forward
        self._record(max_tokens=512, max_outputs=32)

    def _record(self, max_tokens: int, max_outputs: int) -> None:
        recorder = _Recorder(self._kernels.module, max_tokens, max_outputs)
        self._recorder, self._result = recorder, self._forward(recorder)

    def __call__(self, batch: Batch) -> Tensor:
        tokens, outputs = batch.token_ids.numel(), batch.output_rows.numel()
        max_tokens, max_outputs = self._recorder.max_tokens, self._recorder.max_outputs
        if tokens > max_tokens or outputs > max_outputs:
            self._record(max(max_tokens, 2 * tokens), max(max_outputs, 2 * outputs))
        program, step, done = self._recorder.program, _step(batch), 0
        for pause in self._recorder.pauses:
            program.run(self._kernels.pool, done, done := pause.at, *step)
            pause.run(outputs if pause.outputs_only else tokens)
        program.run(self._kernels.pool, done, program.size(), *step)
        return self._result.buffer[: outputs if self._result.outputs_only else tokens, : self._result.width]


class CpuBackend:
    device = torch.device("cpu")

    def __init__(self, kernels: CpuKernels, int8: bool = False) -> None:
        self.name, self.int8 = kernels.instruction_set, int8
        self._kernels = kernels
        self._arena = Arena()
        self._single_op = kernels.module.Program(2**31 - 1, 2**31 - 1)

    def pack(self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False) -> _Matrix:
        module, inputs, channels = self._kernels.module, weights[0].shape[1], sum(len(weight) for weight in weights)
        if any(weight.shape[1] != inputs for weight in weights):
            raise ValueError("the parts of a matrix must have the same number of inputs")
        dtype = torch.int8 if self.int8 else weights[0].dtype
        layout = module.Matrix(self._kernels.dtypes[dtype], channels // 2 if gated else channels, inputs, gated)

        def by_column(values: Tensor) -> Tensor:
            ordered = torch.zeros(layout.panels() * module.PANEL, dtype=torch.float32)
            ordered[[layout.column(channel) for channel in range(channels)] if gated else slice(channels)] = (
                values.float()
            )
            return ordered

        scales = torch.zeros(layout.panels() * module.PANEL, dtype=torch.float32) if layout.integer_sums() else None
        if self.int8:
            weights, parts = zip(*map(quantize, weights), strict=True)
            scales = by_column(torch.cat(parts))
        memory, first = self._arena.take(layout.bytes()), 0
        layout.place(memory.data_ptr(), address(scales, torch.float32))
        for weight in weights:
            layout.fill(first, address(weight, dtype), len(weight))
            first += len(weight)
        return _Matrix(layout, memory, None if bias is None else by_column(bias), scales)

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        # float16 is 8 times finer, but bfloat16 dot products double the speed of attention.
        return torch.bfloat16 if weights == torch.bfloat16 and self._kernels.module.HAS_BFLOAT_DOT else torch.float16

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> _LayerCache:
        module = self._kernels.module
        elements = blocks * block_size * 2 * kv_heads * head_dim + module.CACHE_SLACK
        memory = reserve(elements * dtype.itemsize, huge_from=_SMALL_PAGED_CACHE).view(dtype)
        layout = module.KVCache(memory.data_ptr(), self._kernels.dtypes[dtype], blocks, kv_heads, block_size, head_dim)
        return _LayerCache(layout, memory, kv_heads * head_dim)

    def multiply(self, x: Tensor, matrix: _Matrix) -> Tensor:
        """`x @ matrix.T` in float32, at once and not as part of a recording."""
        x, layout = x.float().contiguous(), matrix.layout
        if x.shape[1] != layout.inputs:
            raise ValueError(f"a matrix with {layout.inputs} inputs cannot take width {x.shape[1]}")
        out, rows = self._output(x.shape[0], layout.outputs)
        self._single_op.linear(rows, self._rows(x), layout, address(matrix.bias, torch.float32), 0, 0.0, False)
        self._single_op.run(self._kernels.pool, 0, self._single_op.size(), x.shape[0], *[0] * 12)
        return out

    def attender(self, batch: Batch) -> Attender:
        step, rotary = _step(batch), functools.cache(lambda width: no_rotation(1, width, self.device).expand(2, -1))

        def attend(qkv: Tensor, cache: _LayerCache, head_dim: int, window: int | None, softcap: float | None) -> Tensor:
            if softcap:
                raise ValueError("the C++ attention has no softcap")
            qkv = qkv.float().contiguous()
            out, rows = self._output(qkv.shape[0], qkv.shape[1] - 2 * cache.kv_width)
            self._single_op.attention(
                rows, self._rows(qkv), self._rows(rotary(head_dim)), cache.layout, 0, 0, 0.0, window or 0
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

    def compile(self, forward: Callable[[Ops], _Activation]) -> Callable[[Batch], Tensor]:
        return _Replay(self._kernels, forward)
