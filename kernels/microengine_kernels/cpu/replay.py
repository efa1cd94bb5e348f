"""Replays a model's recorded ops, in one native call a step."""

from collections.abc import Callable

from torch import Tensor

from ..interface import Batch, Loras, Ops
from .layouts import native_step
from .native import CpuKernels
from .recording import Buffer, Recorder, rows_in_use

_FIRST_MAX_TOKENS = 512
_FIRST_MAX_OUTPUTS = 32


class Replay:
    """Runs a recorded forward pass, and records it again when a batch outgrows the buffers."""

    def __init__(
        self, kernels: CpuKernels, forward: Callable[[Ops], Buffer], loras: Loras | None
    ) -> None:
        self._kernels = kernels
        self._forward = forward
        self._loras = loras
        self._record(max_tokens=_FIRST_MAX_TOKENS, max_outputs=_FIRST_MAX_OUTPUTS)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the result for a batch, which is valid until the next call."""
        self._make_room(batch)
        program = self._recorder.program
        pool = self._kernels.pool
        step = native_step(self._kernels.module, batch)

        next_op = 0
        for work in self._recorder.host_work:
            program.run(pool, step, first_op=next_op, end_op=work.ops_before)
            work.run(batch)
            next_op = work.ops_before
        program.run(pool, step, first_op=next_op)

        return self._result.values[: rows_in_use(batch, self._result.outputs_only)]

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
        recorder = Recorder(self._kernels, max_tokens, max_outputs, self._loras)
        self._result = self._forward(recorder)
        self._recorder = recorder
