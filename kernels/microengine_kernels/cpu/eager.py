"""Runs single C++ ops at once on plain tensors, for a model that is not recorded."""

import torch
from torch import Tensor

from ..interface import Batch
from ..reference.backend import no_rotation
from ..settings import Scoring
from .layouts import PackedMatrix, PagedCache, native_scoring, native_step, padded_width
from .native import CpuKernels, NativeObject

_CPU = torch.device("cpu")


class EagerOps:
    """Runs each op as a program of its own. It reuses one `Program`, for its scratch memory."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._module = kernels.module
        self._pool = kernels.pool
        self._program = kernels.module.Program()

    def multiply(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """Returns `x @ matrix.T` in float32, with the matrix's bias added."""
        x = x.float().contiguous()
        num_rows, width = x.shape
        layout = matrix.layout
        if width != layout.inputs:
            raise ValueError(f"a matrix with {layout.inputs} inputs cannot take width {width}")

        out = self._new_output(num_rows, layout.outputs)
        self._program.clear()
        self._program.linear(out=self._rows(out), x=self._rows(x), matrix=layout)
        self._program.run(self._pool, self._module.Step(num_tokens=num_rows))
        return out

    def attention(
        self, step: NativeObject, qkv: Tensor, rotary: Tensor, cache: PagedCache, scoring: Scoring
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to the cache, and attends over it."""
        qkv = qkv.to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )  # it is changed
        num_rows, width = qkv.shape

        out = self._new_output(num_rows, width - 2 * cache.kv_width)
        self._program.clear()
        self._program.attention(
            out=self._rows(out),
            qkv=self._rows(qkv),
            rotary=self._rows(rotary),
            cache=cache.layout,
            norms=self._module.HeadNorms(),
            scoring=native_scoring(self._module, scoring),
        )
        self._program.run(self._pool, step)
        return out

    def _rows(self, x: Tensor) -> NativeObject:
        return self._module.Rows(data=x.data_ptr(), width=x.shape[1], stride=x.stride(0))

    def _new_output(self, num_rows: int, width: int) -> Tensor:
        stride = padded_width(self._module, width)
        return torch.empty(num_rows, stride, dtype=torch.float32, device=_CPU)[:, :width]


class EagerAttender:
    """Attends over one batch, layer after layer. It is the CPU backend's `Attender`."""

    def __init__(self, kernels: CpuKernels, ops: EagerOps, batch: Batch) -> None:
        self._ops = ops
        self._step = native_step(kernels.module, batch)
        self._no_rotations: dict[int, Tensor] = {}  # by head size

    def __call__(self, qkv: Tensor, cache: PagedCache, head_dim: int, scoring: Scoring) -> Tensor:
        # Queries and keys arrive rotated, so the kernel turns them by an angle of 0.
        if head_dim not in self._no_rotations:
            # Expanding gives the row a stride of 0, so that it serves every token.
            self._no_rotations[head_dim] = no_rotation(1, head_dim, _CPU).expand(2, -1)
        return self._ops.attention(self._step, qkv, self._no_rotations[head_dim], cache, scoring)
