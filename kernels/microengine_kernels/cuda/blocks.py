"""The inner loop of a matmul whose weights are quantised in blocks.

Codes are small numbers that any 16-bit type holds exactly. So the tensor cores multiply the codes
themselves, a group at a time, and the scales are applied to the sums in float32. No weight is ever
rounded.
"""

import math
import struct
from array import array
from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import Codes
from ..reference.matrices import CODE_PADDING, PackedBlocks

_CODE_PADDING = tl.constexpr(CODE_PADDING)
_MOST_DEPTH = 128


class Layout(NamedTuple):
    """A format as the kernel sees it."""

    bits: int
    low_bits: int
    # A table of 16 int8 values, as two words that each hold eight. They are 0 without one.
    first_values: int
    last_values: int
    is_e2m1: bool
    is_e4m3: bool
    offset: int
    group: int
    block: int
    depth: int  # the inputs of one product, which share their scales
    zero_points: bool  # whether minimums count in the units of the codes

    @classmethod
    def of(cls, blocks: PackedBlocks) -> "Layout":
        format = blocks.format
        first_values, last_values = struct.unpack(
            "<2q", array("b", format.table).tobytes().ljust(16, b"\0")
        )
        return cls(
            bits=format.codes.bits,
            low_bits=format.codes.low_bits,
            first_values=first_values,
            last_values=last_values,
            is_e2m1=format.codes is Codes.E2M1,
            is_e4m3=format.codes is Codes.E4M3,
            offset=format.offset,
            group=format.group,
            block=format.block,
            depth=math.gcd(format.group, _MOST_DEPTH),
            zero_points=blocks.scales.shares_scales,
        )


@triton.jit
def _load_bits(
    plane: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    num_inputs: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Loads `[channels, DEPTH]` fields of `WIDTH` bits, from input `first` on."""
    PER_BYTE: tl.constexpr = 8 // WIDTH
    MASK: tl.constexpr = 2**WIDTH - 1
    row_bytes = tl.cdiv(num_inputs, _CODE_PADDING) * (_CODE_PADDING // PER_BYTE)
    start = tl.multiple_of(first // PER_BYTE, DEPTH // PER_BYTE)
    columns = start + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    packed = tl.load(
        plane + channels[:, None] * row_bytes + columns, mask=columns < row_bytes, other=0
    )
    shifts = tl.arange(0, PER_BYTE)[None, None, :] * WIDTH
    fields = packed.to(tl.int32)[:, :, None] >> shifts & MASK
    return tl.reshape(fields, (channels.shape[0], DEPTH))


@triton.jit
def _values_of(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Returns what codes stand for. Moving a small float's bits makes a float16."""
    if LAYOUT.is_e2m1:
        halves = (codes & 7) << 9 | (codes & 8) << 12
        values = halves.to(tl.uint16).to(tl.float16, bitcast=True) * 32768.0
    elif LAYOUT.is_e4m3:
        halves = (codes & 127) << 7 | (codes & 128) << 8
        values = halves.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    elif LAYOUT.first_values != 0:
        first = tl.full(codes.shape, LAYOUT.first_values, tl.int64)
        words = tl.where(codes < 8, first, tl.full(codes.shape, LAYOUT.last_values, tl.int64))
        values = (words >> (codes & 7).to(tl.int64) * 8).to(tl.int8)
    else:
        values = codes - LAYOUT.offset
    return values


@triton.jit
def block_products(
    x_rows: tl.tensor,
    is_real: tl.tensor,
    channels: tl.tensor,
    num_inputs: tl.tensor,
    low_bits: tl.tensor,
    high_bits: tl.tensor,
    block_scales: tl.tensor,
    block_mins: tl.tensor,
    group_scales: tl.tensor,
    group_mins: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns float32 `[rows, channels]` products, before the rows' scales."""
    DEPTH: tl.constexpr = LAYOUT.depth
    group_rows = channels * tl.cdiv(num_inputs, LAYOUT.group)
    block_rows = channels * tl.cdiv(num_inputs, LAYOUT.block)
    sums = tl.zeros((x_rows.shape[0], channels.shape[0]), tl.float32)
    for step in range(tl.cdiv(num_inputs, DEPTH)):
        first = step * DEPTH
        inputs = first + tl.arange(0, DEPTH)[None, :]
        x = tl.load(x_rows + inputs, mask=is_real[:, None] & (inputs < num_inputs), other=0.0)
        groups = group_rows + first // LAYOUT.group
        blocks = block_rows + first // LAYOUT.block

        codes = _load_bits(low_bits, channels, first, num_inputs, LAYOUT.low_bits, DEPTH)
        if high_bits is not None:
            high = _load_bits(
                high_bits, channels, first, num_inputs, LAYOUT.bits - LAYOUT.low_bits, DEPTH
            )
            codes |= high << LAYOUT.low_bits
        if LAYOUT.zero_points:
            codes -= tl.load(group_mins + groups).to(tl.int32)[:, None]
        values = _values_of(codes, LAYOUT).to(x.dtype)

        scales = tl.load(block_scales + blocks).to(tl.float32)
        if group_scales is not None:
            scales *= tl.load(group_scales + groups).to(tl.float32)
        sums = tl.fma(tl.dot(x, tl.trans(values), input_precision="ieee"), scales[None, :], sums)

        if block_mins is not None and not LAYOUT.zero_points:
            mins = tl.load(block_mins + blocks).to(tl.float32)
            if group_mins is not None:
                mins *= tl.load(group_mins + groups).to(tl.float32)
            # A product with ones adds in the tensor cores' order, which no tile changes.
            ones = tl.full((DEPTH, channels.shape[0]), 1.0, tl.float32).to(x.dtype)
            sums = tl.fma(tl.dot(x, ones, input_precision="ieee"), -mins[None, :], sums)
    return sums
