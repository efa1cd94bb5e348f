"""LoRA adapters on CUDA: one kernel shrinks each row to its adapter's ranks, and one expands it.

The kernels find an adapter through a directory on the device, so a graph can apply one that was
loaded after the graph was recorded. A tile of rows is multiplied once for each adapter that it has,
and only that adapter's rows are stored. Tiles have one shape, and each sum has one accumulator.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..loras import LoraTerm
from ..reference.loras import ReferenceLoras, ReferencePartLoras
from ..reference.matrices import RowMatrix
from .chain import aligned, launch_options, wait_for_inputs

_ROWS = tl.constexpr(16)  # of a tile
_RANKS = tl.constexpr(16)  # that are taken at a time; an adapter's are padded to a multiple
_CHANNELS = 128  # for each program that expands
_DEPTH_BYTES = 256  # of a row's inputs that are taken at a time
# A step with few tiles of rows shares each one's adapters among programs, up to about this many.
_ENOUGH_PROGRAMS = 64

_FIRST_CAPACITY = 64  # slots in a directory
_NO_SLOT = tl.constexpr(2**31 - 1)

# The int64 fields of a directory's entry: the padded ranks, and then the factors' addresses.
_NUM_RANKS = tl.constexpr(0)
_DOWN = tl.constexpr(1)
_SCALES = tl.constexpr(2)
_UP = tl.constexpr(3)
_NUM_FIELDS = tl.constexpr(4)


@triton.jit
def _next_slot(slots: tl.tensor, after: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns the `count`-th of the distinct slots above `after`, or `_NO_SLOT`."""
    for _ in range(count):
        after = tl.min(tl.where(slots > after, slots, _NO_SLOT))
    return after


@triton.jit
def _first_slot(slots: tl.tensor) -> tl.tensor:
    """Returns the first of this program's share of a tile's slots."""
    return _next_slot(slots, tl.min(slots), tl.program_id(2))


@triton.jit
def _ranks_of(directory: tl.tensor, capacity: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Returns 0 for the base model, and for an adapter that does not change this matrix."""
    ranks = tl.load(directory + slot * _NUM_FIELDS + _NUM_RANKS, mask=slot < capacity, other=0)
    return tl.multiple_of(ranks.to(tl.int32), _RANKS)


@triton.jit
def _factor(
    directory: tl.tensor, slot: tl.tensor, FIELD: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    address = tl.load(directory + slot * _NUM_FIELDS + FIELD)
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), 16)


@triton.jit(do_not_specialize=["num_rows", "capacity"], do_not_specialize_on_alignment=["slots"])
def _shrink_kernel(
    x: tl.tensor,
    slots: tl.tensor,
    directory: tl.tensor,
    shrunk: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    most_ranks: tl.tensor,
    capacity: tl.tensor,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Computes `_RANKS` of the ranks of a tile of rows."""
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)
    first_rank = tl.program_id(1) * _RANKS
    ranks = first_rank + tl.arange(0, _RANKS)
    wait_for_inputs(CHAINED)

    row_slots = tl.load(slots + rows, mask=rows < num_rows, other=_NO_SLOT)
    slot = _first_slot(row_slots)
    while slot != _NO_SLOT:
        if first_rank < _ranks_of(directory, capacity, slot):
            is_own = (row_slots == slot)[:, None]
            x_rows = x + rows[:, None] * num_inputs
            down = _factor(directory, slot, _DOWN, x.dtype.element_ty)
            down_rows = down + ranks.to(tl.int64)[:, None] * num_inputs
            sums = tl.zeros((_ROWS, _RANKS), tl.float32)
            for step in range(tl.cdiv(num_inputs, DEPTH)):
                inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
                inside = inputs < num_inputs
                values = tl.load(x_rows + inputs, mask=is_own & inside, other=0.0)
                weights = tl.load(down_rows + inputs, mask=inside, other=0.0)
                sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
            sums *= tl.load(_factor(directory, slot, _SCALES, tl.float32) + ranks)[None, :]
            targets = shrunk + rows[:, None] * most_ranks + ranks[None, :]
            tl.store(targets, sums.to(shrunk.dtype.element_ty), mask=is_own)
        slot = _next_slot(row_slots, slot, tl.num_programs(2))


@triton.jit(do_not_specialize=["num_rows", "capacity"], do_not_specialize_on_alignment=["slots"])
def _expand_kernel(
    shrunk: tl.tensor,
    slots: tl.tensor,
    directory: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_channels: tl.tensor,
    most_ranks: tl.tensor,
    capacity: tl.tensor,
    CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Computes some channels of a tile of rows. A row with no ranks gets zeros."""
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)
    inside = channels < num_channels
    wait_for_inputs(CHAINED)

    row_slots = tl.load(slots + rows, mask=rows < num_rows, other=_NO_SLOT)
    slot = _first_slot(row_slots)
    while slot != _NO_SLOT:
        is_own = (row_slots == slot)[:, None]
        num_ranks = _ranks_of(directory, capacity, slot)
        sums = tl.zeros((_ROWS, CHANNELS), tl.float32)
        if num_ranks > 0:
            shrunk_rows = shrunk + rows[:, None] * most_ranks
            up = _factor(directory, slot, _UP, shrunk.dtype.element_ty)
            up_rows = up + channels[:, None] * num_ranks
            for step in range(num_ranks // _RANKS):
                ranks = step * _RANKS + tl.arange(0, _RANKS)[None, :]
                values = tl.load(shrunk_rows + ranks, mask=is_own, other=0.0)
                weights = tl.load(up_rows + ranks, mask=inside[:, None], other=0.0)
                sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
        targets = out + rows[:, None] * num_channels + channels[None, :]
        tl.store(targets, sums.to(out.dtype.element_ty), mask=is_own & inside[None, :])
        slot = _next_slot(row_slots, slot, tl.num_programs(2))


class TritonPartLoras(ReferencePartLoras):
    """Also lists the adapters' factors in a directory, for the kernels."""

    rank_padding = _RANKS.value

    def __init__(self, part: RowMatrix) -> None:
        super().__init__(part)
        self._num_channels = len(part.stored)
        self._most_ranks = 0  # of any adapter so far
        self._directory = part.stored.new_zeros(
            _FIRST_CAPACITY, _NUM_FIELDS.value, dtype=torch.int64
        )

    def put(self, entry: int, terms: Sequence[LoraTerm], slot: int) -> bool:
        super().put(entry, terms, slot)
        factors = self._by_entry[entry]
        ranks = len(factors.down)

        # A graph holds the directory's address, and the sizes of its launches.
        outdates = entry >= len(self._directory) or ranks > self._most_ranks
        if entry >= len(self._directory):
            more = self._directory.new_zeros(entry, _NUM_FIELDS.value)
            self._directory = torch.cat([self._directory, more])
        self._most_ranks = max(self._most_ranks, ranks)

        fields = [ranks, factors.down.data_ptr(), factors.scales.data_ptr(), factors.up.data_ptr()]
        self._directory[entry].copy_(torch.tensor(fields, device="cpu"))
        return outdates

    def clear(self, entry: int) -> None:
        if entry in self._by_entry:
            self._directory[entry].zero_()
        super().clear(entry)

    def terms(self, x: Tensor, slots: Tensor) -> Tensor:
        """Returns what each row's adapter adds to its products, which is 0 if it has none."""
        num_rows, num_inputs = x.shape
        shrunk = x.new_empty(num_rows, self._most_ranks)
        out = x.new_empty(num_rows, self._num_channels)
        if num_rows == 0:
            return out

        row_tiles = triton.cdiv(num_rows, _ROWS.value)
        shares = min(num_rows, _ROWS.value, triton.cdiv(_ENOUGH_PROGRAMS, row_tiles))
        shared = {
            "slots": slots,
            "directory": self._directory,
            "shrunk": shrunk,
            "num_rows": num_rows,
            "most_ranks": self._most_ranks,
            "capacity": len(self._directory),
            **launch_options(all_registers=True),
        }
        _shrink_kernel[(row_tiles, self._most_ranks // _RANKS.value, shares)](
            x=aligned(x), num_inputs=num_inputs, DEPTH=_DEPTH_BYTES // x.element_size(), **shared
        )
        _expand_kernel[(row_tiles, triton.cdiv(self._num_channels, _CHANNELS), shares)](
            out=out, num_channels=self._num_channels, CHANNELS=_CHANNELS, **shared
        )
        return out


class TritonLoras(ReferenceLoras):
    def _new_part(self, part: RowMatrix) -> TritonPartLoras:
        return TritonPartLoras(part)
