"""Records a model's ops once, over static buffers, and replays them in one native call a step."""

from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import AllReduce, Batch, Norm, Ops
from .layouts import PackedMatrix, PagedCache, native_step, padded_width
from .native import CpuKernels, NativeObject, address
from .pages import reserve

_FIRST_MAX_TOKENS = 512
_FIRST_MAX_OUTPUTS = 32
_CACHE_LINE_FLOATS = 16


class Buffer:
    """Stands for an activation in a recording, with a row for each token or for each output.

    Once the model drops its last reference, the memory goes back to `free` for later ops to take.
    """

    def __init__(
        self, module: ModuleType, memory: Tensor, width: int, outputs_only: bool, free: list[Tensor]
    ) -> None:
        self.width = width
        self.outputs_only = outputs_only
        self.values = memory[:, :width]
        self.rows: NativeObject = module.Rows(
            data=memory.data_ptr(), width=width, stride=memory.stride(0), outputs_only=outputs_only
        )
        self._memory = memory
        self._free = free

    def __del__(self) -> None:
        self._free.append(self._memory)


def _rows_in_use(batch: Batch, outputs_only: bool) -> int:
    """Returns how many rows of a buffer a batch fills."""
    if outputs_only:
        return batch.output_rows.numel()
    return batch.token_ids.numel()


class _Reduction(NamedTuple):
    """Describes a sum over ranks, which torch computes between two of the program's ops."""

    ops_before: int
    all_reduce: AllReduce
    terms: Tensor
    add_to: Tensor | None  # without it, the sum replaces `terms`
    outputs_only: bool

    def run(self, batch: Batch) -> None:
        """Computes the sum, on the rows that the batch fills."""
        num_rows = _rows_in_use(batch, self.outputs_only)
        total = self.all_reduce(self.terms[:num_rows])
        if self.add_to is None:
            self.terms[:num_rows] = total
        else:
            self.add_to[:num_rows] += total


class _Recorder:
    """Implements `Ops` by appending each op to a C++ program, and computes nothing."""

    def __init__(self, module: ModuleType, max_tokens: int, max_outputs: int) -> None:
        self.max_tokens = max_tokens
        self.max_outputs = max_outputs
        self.program: NativeObject = module.Program(max_tokens=max_tokens, max_outputs=max_outputs)
        self.reductions: list[_Reduction] = []
        self._module = module
        # The memory of dropped buffers, by their width and `outputs_only`.
        self._free: defaultdict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self._kept_alive: list[object] = []  # the program holds only their addresses

    def embed(self, table: PackedMatrix) -> Buffer:
        out = self._new_buffer(table.layout.inputs)
        self._kept_alive.append(table)
        self.program.embed(out=out.rows, table=table.layout)
        return out

    def rotary(self, frequencies: Tensor, scale: float) -> Buffer:
        out = self._new_buffer(2 * len(frequencies))
        self.program.rotary(out=out.rows, frequencies=self._keep_floats(frequencies), scale=scale)
        return out

    def linear(
        self,
        x: Buffer,
        matrix: PackedMatrix,
        *,
        norm: Norm | None = None,
        add_to: Buffer | None = None,
    ) -> Buffer:
        layout = matrix.layout
        out = add_to or self._new_buffer(layout.outputs, outputs_only=x.outputs_only)
        widths_fit = x.width == layout.inputs and out.width == layout.outputs
        if not widths_fit or out.outputs_only != x.outputs_only:
            raise ValueError(
                f"a {layout.outputs}x{layout.inputs} matrix "
                f"cannot map width {x.width} to {out.width}"
            )

        norm_weight = None
        eps = 0.0
        if norm is not None:
            norm_weight = norm.weight
            eps = norm.eps

        self._kept_alive.append(matrix)
        self.program.linear(
            out=out.rows,
            x=x.rows,
            matrix=layout,
            bias=self._keep_floats(matrix.bias),
            norm=self._keep_floats(norm_weight),
            eps=eps,
            add_to_out=add_to is not None,
        )
        return out

    def attention(
        self,
        qkv: Buffer,
        rotary: Buffer,
        cache: PagedCache,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Buffer:
        query_weight = None
        key_weight = None
        eps = 0.0
        if qk_norm is not None:
            query_norm, key_norm = qk_norm
            query_weight = query_norm.weight
            key_weight = key_norm.weight
            eps = query_norm.eps

        out = self._new_buffer(qkv.width - 2 * cache.kv_width)
        self._kept_alive.append(cache)
        self.program.attention(
            out=out.rows,
            qkv=qkv.rows,
            rotary=rotary.rows,
            cache=cache.layout,
            query_norm=self._keep_floats(query_weight),
            key_norm=self._keep_floats(key_weight),
            eps=eps,
            window=window or 0,
        )
        return out

    def select_outputs(self, x: Buffer) -> Buffer:
        out = self._new_buffer(x.width, outputs_only=True)
        self.program.select_outputs(out=out.rows, x=x.rows)
        return out

    def reduce(self, x: Buffer, all_reduce: AllReduce, add_to: Buffer | None = None) -> Buffer:
        # The reduction holds tensors and not buffers, so that their memory can still be reused.
        reduction = _Reduction(
            ops_before=self.program.num_ops(),
            all_reduce=all_reduce,
            terms=x.values,
            add_to=None if add_to is None else add_to.values,
            outputs_only=x.outputs_only,
        )
        self.reductions.append(reduction)
        return add_to or x

    def _new_buffer(self, width: int, *, outputs_only: bool = False) -> Buffer:
        """Returns a buffer, on the memory of a dropped one of the same shape if there is one."""
        free = self._free[width, outputs_only]
        if not free:
            free.append(self._allocate(width, outputs_only))
        return Buffer(self._module, free.pop(), width, outputs_only, free)

    def _allocate(self, width: int, outputs_only: bool) -> Tensor:
        """Returns new memory for a buffer, which lives as long as the recording."""
        num_rows = self.max_outputs if outputs_only else self.max_tokens
        # The extra line keeps the rows of a power-of-two width out of each other's cache sets.
        stride = padded_width(self._module, width) + _CACHE_LINE_FLOATS
        memory = reserve(num_rows * stride * torch.float32.itemsize)
        self._kept_alive.append(memory)
        return memory.view(torch.float32).view(num_rows, stride)

    def _keep_floats(self, tensor: Tensor | None) -> int:
        """Keeps a float32 tensor alive, and returns its address."""
        self._kept_alive.append(tensor)
        return address(tensor, torch.float32)


class Replay:
    """Runs a recorded forward pass, and records it again when a batch outgrows the buffers."""

    def __init__(self, kernels: CpuKernels, forward: Callable[[Ops], Buffer]) -> None:
        self._kernels = kernels
        self._forward = forward
        self._record(max_tokens=_FIRST_MAX_TOKENS, max_outputs=_FIRST_MAX_OUTPUTS)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the result for a batch, which is valid until the next call."""
        self._make_room(batch)
        program = self._recorder.program
        pool = self._kernels.pool
        step = native_step(self._kernels.module, batch)

        next_op = 0
        for reduction in self._recorder.reductions:
            program.run(pool, step, first_op=next_op, end_op=reduction.ops_before)
            reduction.run(batch)
            next_op = reduction.ops_before
        program.run(pool, step, first_op=next_op)

        return self._result.values[: _rows_in_use(batch, self._result.outputs_only)]

    def _make_room(self, batch: Batch) -> None:
        """Records again on larger buffers, if the batch does not fit."""
        num_tokens = batch.token_ids.numel()
        num_outputs = batch.output_rows.numel()
        recorder = self._recorder
        if num_tokens > recorder.max_tokens or num_outputs > recorder.max_outputs:
            self._record(
                max_tokens=max(recorder.max_tokens, 2 * num_tokens),
                max_outputs=max(recorder.max_outputs, 2 * num_outputs),
            )

    def _record(self, max_tokens: int, max_outputs: int) -> None:
        recorder = _Recorder(self._kernels.module, max_tokens, max_outputs)
        self._result = self._forward(recorder)
        self._recorder = recorder
