"""The message that tells the other ranks to run a step. It follows the batch's own fields."""

import msgspec
import numpy

from ..batch import FIELDS, AttentionState, HostBatch


class _Array(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class StepMessage(msgspec.Struct, array_like=True):
    """A `HostBatch`, and which worker is to run it."""

    worker_index: int
    state: AttentionState
    num_outputs: int
    arrays: list[_Array]  # in the order of `FIELDS`
    has_pending: bool  # whether some token ids are known only to the first rank's device

    @classmethod
    def of(cls, worker_index: int, batch: HostBatch) -> "StepMessage":
        arrays = [
            _Array(array.dtype.char, array.shape, bytearray(array))
            for array in batch.arrays().values()
        ]
        has_pending = bool((batch.token_ids < 0).any())
        return cls(worker_index, batch.state, batch.num_outputs, arrays, has_pending)

    def host_batch(self) -> HostBatch:
        arrays = {
            name: numpy.frombuffer(array.data, array.dtype).reshape(array.shape)
            for name, array in zip(FIELDS, self.arrays, strict=True)
        }
        return HostBatch(**arrays, state=self.state, num_outputs=self.num_outputs)
