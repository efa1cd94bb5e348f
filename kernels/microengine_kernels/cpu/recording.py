"""Records a model's ops once, over static buffers, and replays them in one native call a step."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import Batch, Norm, Ops, Total
from .native import CpuKernels, address
from .pages import reserve


class PackedMatrix(NamedTuple):
    layout: Any
    memory: Tensor
    bias: Tensor | None  # in the layout's column order
    scales: Tensor | None


class PagedCache(NamedTuple):
    layout: Any
    memory: Tensor
    kv_width: int


class Buffer:
    """A static buffer, which later ops may take once the model has dropped its last reference."""

    def __init__(
        self, module: Any, buffer: Tensor, width: int, outputs_only: bool, free: list[Tensor]
    ) -> None:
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

    def _new(self, width: int, outputs_only: bool = False) -> Buffer:
        free = self._free[width, outputs_only]
        if not free:
            rows = self.max_outputs if outputs_only else self.max_tokens
            # The extra line keeps the rows of a power-of-two width out of each other's cache sets.
            stride = width + -width % self._module.ROW_PADDING + 16
            free.append(reserve(rows * stride * 4).view(torch.float32).view(rows, stride))
            self._referenced.append(free[-1])
        return Buffer(self._module, free.pop(), width, outputs_only, free)

    def _floats(self, tensor: Tensor | None) -> int:
        self._referenced.append(tensor)
        return address(tensor, torch.float32)

    def embed(self, table: PackedMatrix) -> Buffer:
        out = self._new(table.layout.inputs)
        self._referenced.append(table)
        self.program.embed(out.rows, table.layout)
        return out

    def rotary(self, frequencies: Tensor, scale: float) -> Buffer:
        out = self._new(2 * len(frequencies))
        self.program.rotary(out.rows, self._floats(frequencies), scale)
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
        out = add_to or self._new(layout.outputs, x.outputs_only)
        if (x.width, out.width, out.outputs_only) != (
            layout.inputs,
            layout.outputs,
            x.outputs_only,
        ):
            raise ValueError(
                f"a {layout.outputs}x{layout.inputs} matrix cannot map width {x.width} to {out.width}"
            )
        weight, eps = norm or (None, 0.0)
        self._referenced.append(matrix)
        self.program.linear(
            out.rows,
            x.rows,
            layout,
            self._floats(matrix.bias),
            self._floats(weight),
            eps,
            add_to is not None,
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
        out = self._new(qkv.width - 2 * cache.kv_width)
        (query_norm, eps), (key_norm, _) = qk_norm or ((None, 0.0), (None, 0.0))
        norms = self._floats(query_norm), self._floats(key_norm)
        self._referenced.append(cache)
        self.program.attention(
            out.rows, qkv.rows, rotary.rows, cache.layout, *norms, eps, window or 0
        )
        return out

    def select_outputs(self, x: Buffer) -> Buffer:
        out = self._new(x.width, outputs_only=True)
        self.program.select_outputs(out.rows, x.rows)
        return out

    def reduce(self, x: Buffer, total: Total, add_to: Buffer | None = None) -> Buffer:
        target = None if add_to is None else add_to.buffer[:, : x.width]
        self.pauses.append(
            _Pause(self.program.size(), total, x.buffer[:, : x.width], target, x.outputs_only)
        )
        return add_to or x


def step_fields(batch: Batch) -> tuple[int, ...]:
    """The fields of `Step` in csrc/op.h."""
    paging, rows = batch.attention, batch.output_rows
    indices = (
        batch.token_ids,
        batch.positions,
        paging.slot_mapping,
        rows,
        paging.query_start_loc,
        paging.block_tables,
    )
    sizes = batch.token_ids.numel(), rows.numel(), *paging.block_tables.shape
    media = (
        batch.media_rows.numel(),
        address(batch.media_rows, torch.int32),
        address(batch.media, torch.float32),
    )
    return *sizes, *(address(tensor, torch.int32) for tensor in indices), *media


class Replay:
    """Runs the recording, and records again on larger buffers when a batch outgrows them."""

    def __init__(self, kernels: CpuKernels, forward: Callable[[Ops], Buffer]) -> None:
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
        program, step, done = self._recorder.program, step_fields(batch), 0
        for pause in self._recorder.pauses:
            program.run(self._kernels.pool, done, done := pause.at, *step)
            pause.run(outputs if pause.outputs_only else tokens)
        program.run(self._kernels.pool, done, program.size(), *step)
        return self._result.buffer[
            : outputs if self._result.outputs_only else tokens, : self._result.width
        ]
