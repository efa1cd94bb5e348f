"""The inner loop of a matmul whose weights are quantised in blocks.

Codes are small numbers that any 16-bit type holds exactly. So the tensor cores multiply the codes
themselves, a group at a time, and the scales are applied to the sums in float32. No weight is ever
rounded.

The weights are the left operand, which the tensor cores take from registers, and codes become
floats by bit operations. `make check-cuda` counts the instructions of this loop.
"""

import math
import struct
from array import array
from typing import NamedTuple

import triton
import triton.language as tl

from ..blocks import Codes
from ..reference.matrices import STEP_INPUTS, WORD_BITS, PackedBlocks, slice_inputs

_STEP = tl.constexpr(STEP_INPUTS)
_WORD_BITS = tl.constexpr(WORD_BITS)
_BOTH = tl.constexpr(1 + 2**WORD_BITS)  # repeats a mask for both words of a pair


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
    depth: int  # the inputs of one product
    span: int  # the inputs of the products that are scaled together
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
            depth=slice_inputs(format),
            span=math.gcd(format.group, STEP_INPUTS),
            zero_points=blocks.scales.shares_scales,
        )


@triton.jit
def _load_bits(
    plane: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    step: tl.tensor,
    num_inputs: tl.tensor,
    SLICE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Loads one of a step's slices, in the low bits of `[channels, DEPTH / 2]` pairs of words."""
    PER_WORD: tl.constexpr = _WORD_BITS.value // WIDTH
    SLICES: tl.constexpr = _STEP.value // DEPTH
    PADDING: tl.constexpr = max(_STEP.value, PER_WORD * DEPTH)
    PAIRS: tl.constexpr = DEPTH // 2
    row_pairs = tl.cdiv(num_inputs, PADDING) * (PADDING // PER_WORD // 2)
    if PER_WORD <= SLICES:
        run = step * (SLICES // PER_WORD) + SLICE // PER_WORD
        shift = SLICE % PER_WORD * WIDTH
    else:
        run = step * SLICES // PER_WORD
        shift = (step * SLICES % PER_WORD + SLICE) * WIDTH
    start = plane.to(tl.pointer_type(tl.int32)) + first_channel * row_pairs
    rows = start + channels[:, None].to(tl.int64) * row_pairs + tl.arange(0, PAIRS)[None, :]
    return tl.load(rows + run * PAIRS) >> shift


@triton.jit
def _words(pairs: tl.tensor) -> tl.tensor:
    words = tl.join(pairs.to(tl.uint16), (pairs >> _WORD_BITS).to(tl.uint16))
    return tl.reshape(words, (pairs.shape[0], 2 * pairs.shape[1]))


@triton.jit
def _integers(
    codes: tl.tensor, offsets: tl.tensor, BITS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Returns `codes - offsets`. A code becomes the mantissa of a float whose last bit counts 1."""
    MANTISSA: tl.constexpr = TYPE.fp_mantissa_width
    if BITS <= MANTISSA and TYPE.primitive_bitwidth == _WORD_BITS:
        floats = _words(codes | (TYPE.exponent_bias + MANTISSA << MANTISSA) * _BOTH)
        values = floats.to(TYPE, bitcast=True) - (offsets + 2.0**MANTISSA).to(TYPE)
    else:
        floats = _words(codes).to(tl.int32) | (127 + 23 << 23)
        values = (floats.to(tl.float32, bitcast=True) - (offsets + 2.0**23)).to(TYPE)
    return values


@triton.jit
def _small_floats(
    pairs: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Moves a code's sign and other bits to their places in a 16-bit float, and mends its bias."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16
    BIAS: tl.constexpr = 2 ** (EXPONENT - 1) - 1
    SIGN: tl.constexpr = EXPONENT + MANTISSA
    signs = (pairs & 2**SIGN * _BOTH) << (15 - SIGN)
    others = (pairs & (2**SIGN - 1) * _BOTH) << (HALF.fp_mantissa_width - MANTISSA)
    factor = tl.full((), 2.0 ** (HALF.exponent_bias - BIAS), HALF)
    return (_words(signs | others).to(HALF, bitcast=True) * factor).to(TYPE)


@triton.jit
def _entries(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Returns the table's entries for the lowest four bits, plus 128."""
    first = tl.full(codes.shape, LAYOUT.first_values, tl.int64)
    table = tl.where((codes & 8) == 0, first, tl.full(codes.shape, LAYOUT.last_values, tl.int64))
    return (table >> (codes & 7).to(tl.int64) * 8).to(tl.int32) & 255 ^ 128


@triton.jit
def _values_of(
    pairs: tl.tensor, offsets: tl.tensor, LAYOUT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Returns what the codes in the words' low bits stand for. E2M1's are halved."""
    codes = pairs & (2**LAYOUT.bits - 1) * _BOTH
    if LAYOUT.is_e2m1:
        values = _small_floats(pairs, 2, 1, TYPE)
    elif LAYOUT.is_e4m3:
        values = _small_floats(pairs, 4, 3, TYPE)
    elif LAYOUT.first_values != 0:
        entries = _entries(codes, LAYOUT) | _entries(codes >> _WORD_BITS, LAYOUT) << _WORD_BITS
        values = _integers(entries, offsets + 128, 8, TYPE)
    else:
        values = _integers(codes, offsets, LAYOUT.bits, TYPE)
    return values


@triton.jit
def _scale_index(
    step: tl.tensor,
    num_inputs: tl.tensor,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tensor:
    """Returns the group or the block of a step's span, in a form that the compiler can simplify."""
    if SIZE % _STEP.value == 0:
        index = step // (SIZE // _STEP)
    elif WHOLE_STEPS and _STEP % SIZE == 0:
        index = step * (_STEP // SIZE) + OFFSET // SIZE
    else:  # a span past the row's end has inputs of 0, and takes the last scales
        index = tl.minimum(step * _STEP + OFFSET, num_inputs - 1) // SIZE
    return index


@triton.jit
def _factors(
    of_blocks: tl.tensor, of_groups: tl.tensor, blocks: tl.tensor, groups: tl.tensor
) -> tl.tensor:
    """Loads a column of scales or of minimums."""
    factors = tl.load(of_blocks + blocks).to(tl.float32)
    if of_groups is not None:
        factors *= tl.load(of_groups + groups).to(tl.float32)
    return factors[:, None]


@triton.jit
def block_products(
    x_rows: tl.tensor,
    matrix: tl.tensor,
    channels: tl.tensor,
    num_channels: tl.tensor,
    num_inputs: tl.tensor,
    low_bits: tl.tensor,
    high_bits: tl.tensor,
    block_scales: tl.tensor,
    block_mins: tl.tensor,
    group_scales: tl.tensor,
    group_mins: tl.tensor,
    LAYOUT: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> tl.tensor:
    """Returns float32 `[rows, channels]` products, before the rows' scales.

    A matrix's scales have their channels last, so that a tile reads them together.
    """
    DEPTH: tl.constexpr = LAYOUT.depth
    SPAN: tl.constexpr = LAYOUT.span
    LOW_BITS: tl.constexpr = LAYOUT.low_bits
    HIGH_BITS: tl.constexpr = LAYOUT.bits - LOW_BITS
    x_starts = x_rows + tl.arange(0, DEPTH)[None, :]
    first_channel = matrix * num_channels
    HAS_MINS: tl.constexpr = block_mins is not None and not LAYOUT.zero_points
    first_group = first_channel * tl.cdiv(num_inputs, LAYOUT.group)
    first_block = first_channel * tl.cdiv(num_inputs, LAYOUT.block)
    block_scales += first_block
    if HAS_MINS:
        block_mins += first_block
    if group_scales is not None:
        group_scales += first_group
    if group_mins is not None:
        group_mins += first_group

    sums = tl.zeros((channels.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(tl.cdiv(num_inputs, _STEP)):
        for first in tl.static_range(0, _STEP, SPAN):
            group = _scale_index(step, num_inputs, first, LAYOUT.group, WHOLE_STEPS)
            block = _scale_index(step, num_inputs, first, LAYOUT.block, WHOLE_STEPS)
            groups = (group * num_channels + channels).to(tl.uint32)
            blocks = (block * num_channels + channels).to(tl.uint32)
            offsets = tl.full((), LAYOUT.offset, tl.float32)
            if LAYOUT.zero_points:
                offsets = tl.load(group_mins + groups).to(tl.float32)[:, None]

            products = tl.zeros(sums.shape, tl.float32)
            totals = products
            for index in tl.static_range(first // DEPTH, (first + SPAN) // DEPTH):
                inputs = step * _STEP + index * DEPTH + tl.arange(0, DEPTH)[None, :]
                if WHOLE_STEPS:
                    x = tl.load(x_starts + step * _STEP + index * DEPTH)
                else:
                    x = tl.load(x_rows + inputs, mask=inputs < num_inputs, other=0)
                pairs = _load_bits(
                    low_bits, first_channel, channels, step, num_inputs, index, LOW_BITS, DEPTH
                )
                if high_bits is not None:
                    high = _load_bits(
                        high_bits,
                        first_channel,
                        channels,
                        step,
                        num_inputs,
                        index,
                        HIGH_BITS,
                        DEPTH,
                    )
                    pairs &= (2**LOW_BITS - 1) * _BOTH
                    pairs |= (high & (2**HIGH_BITS - 1) * _BOTH) << LOW_BITS
                values = _values_of(pairs, offsets, LAYOUT, x.dtype)
                products = tl.dot(values, tl.trans(x), products, input_precision="ieee")
                if HAS_MINS:  # a product with ones adds in an order that no tile changes
                    if index == 0:  # in the codes' layout, or Triton 3.6 would not pipeline `x`
                        minus_ones = tl.fma(
                            values, tl.zeros_like(values), tl.zeros_like(values) - 1
                        )
                    totals = tl.dot(minus_ones, tl.trans(x), totals, input_precision="ieee")

            scales = _factors(block_scales, group_scales, blocks, groups)
            sums = tl.fma(products, scales * (1 + LAYOUT.is_e2m1), sums)
            if HAS_MINS:
                mins = _factors(block_mins, group_mins, blocks, groups)
                sums = tl.fma(totals, mins, sums)
    return tl.trans(sums)
