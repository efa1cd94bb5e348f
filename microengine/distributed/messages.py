"""The message that tells the other ranks to run a step. It follows the batch's own fields."""

import msgspec
import numpy

from ..core.batch import FIELDS, AttentionState, Batch, HostBatch, StateCopies


class _Array(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class StepMessage(msgspec.Struct, tag=True, array_like=True):
    """A `HostBatch`, and which worker is to run it."""

    runner_index: int
    state: AttentionState
    num_outputs: int
    state_copies: StateCopies
    arrays: list[_Array]  # in the order of `FIELDS`
    from_device: tuple[str, ...]  # the fields that only the first rank's device knows, which follow

    @classmethod
    def of(cls, runner_index: int, batch: Batch) -> "StepMessage":
        arrays = [
            _Array(array.dtype.char, array.shape, bytearray(array))
            for array in batch.host.arrays().values()
        ]
        return cls(
            runner_index=runner_index,
            state=batch.host.state,
            num_outputs=batch.host.num_outputs,
            state_copies=batch.host.state_copies,
            arrays=arrays,
            from_device=batch.from_device,
        )

    def host_batch(self) -> HostBatch:
        arrays = {
            name: numpy.frombuffer(array.data, array.dtype).reshape(array.shape)
            for name, array in zip(FIELDS, self.arrays, strict=True)
        }
        return HostBatch(
            **arrays, state=self.state, num_outputs=self.num_outputs, state_copies=self.state_copies
        )
