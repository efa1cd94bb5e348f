"""The C++ backend: records a model's ops once, and replays them in one native call a step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backend import Batch, Norm, Ops
from .native import CpuKernels, address
from .pages import Arena, reserve


class _Matrix(NamedTuple):
    layout: Any
    memory: Tensor
    bias: Tensor | None  # in the layout's column order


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


class _Recorder:
    def __init__(self, module: Any, max_tokens: int, max_outputs: int) -> None:
        self.program = module.Program(max_tokens, max_outputs)
        self.max_tokens, self.max_outputs = max_tokens, max_outputs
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


class _Replay:
    """Runs the recording, and records again on larger buffers when a batch outgrows them."""

    def __init__(self, kernels: CpuKernels, forward: Callable[[Ops], _Activation]) -> None:
        self._kernels, self._forward = kernels, forward
        self._record(max_tokens=512, max_outputs=32)

    def _record(self, max_tokens: int, max_outputs: int) -> None:
        recorder = _Recorder(self._kernels.module, max_tokens, max_outputs)
        self._recorder, self._result = recorder, self._forward(recorder)

    def __call__(self, batch: Batch) -> Tensor:
        paging = batch.attention
        tokens, outputs = batch.token_ids.numel(), batch.output_rows.numel()
        max_tokens, max_outputs = self._recorder.max_tokens, self._recorder.max_outputs
        if tokens > max_tokens or outputs > max_outputs:
            self._record(max(max_tokens, 2 * tokens), max(max_outputs, 2 * outputs))
        indices = (
            batch.token_ids,
            batch.positions,
            paging.slot_mapping,
            batch.output_rows,
            paging.query_start_loc,
            paging.block_tables,
        )
        addresses = [address(tensor, torch.int32) for tensor in indices]
        self._recorder.program.run(self._kernels.pool, tokens, outputs, *paging.block_tables.shape, *addresses)
        return self._result.buffer[: outputs if self._result.outputs_only else tokens, : self._result.width]


class CpuBackend:
    device = torch.device("cpu")

    def __init__(self, kernels: CpuKernels) -> None:
        self.name = kernels.instruction_set
        self._kernels = kernels
        self._arena = Arena()

    def pack(self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False) -> _Matrix:
        module, dtype, inputs = self._kernels.module, weights[0].dtype, weights[0].shape[1]
        if any(weight.shape[1] != inputs for weight in weights):
            raise ValueError("the parts of a matrix must have the same number of inputs")
        channels = sum(len(weight) for weight in weights)
        layout = module.Matrix(self._kernels.dtypes[dtype], channels // 2 if gated else channels, inputs, gated)
        memory = self._arena.take(layout.bytes())
        layout.place(memory.data_ptr())
        first = 0
        for weight in weights:
            layout.fill(first, address(weight, dtype), len(weight))
            first += len(weight)
        if bias is None:
            return _Matrix(layout, memory, None)
        by_column = torch.zeros(layout.panels() * module.PANEL, dtype=torch.float32)
        by_column[[layout.column(channel) for channel in range(channels)]] = bias.float()
        return _Matrix(layout, memory, by_column)

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        # float16 is 8 times finer, but bfloat16 dot products double the speed of attention.
        return torch.bfloat16 if weights == torch.bfloat16 and self._kernels.module.HAS_BFLOAT_DOT else torch.float16

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> _LayerCache:
        module = self._kernels.module
        elements = blocks * block_size * 2 * kv_heads * head_dim + module.CACHE_SLACK
        memory = reserve(elements * dtype.itemsize).view(dtype)
        layout = module.KVCache(memory.data_ptr(), self._kernels.dtypes[dtype], blocks, kv_heads, block_size, head_dim)
        return _LayerCache(layout, memory, kv_heads * head_dim)

    def compile(self, forward: Callable[[Ops], _Activation]) -> Callable[[Batch], Tensor]:
        return _Replay(self._kernels, forward)
