"""Multiplies rows by a stack of matrices: a layer's experts, a matrix for each head, or one alone.

As in `linear.py`, each output has one accumulator, which walks the inputs in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..blocks import BlockScales
from ..reference.matrices import STEP_INPUTS, RowMatrix
from ..settings import SILU, Gate
from .blocks import Layout, block_products
from .chain import AMPERE, HOPPER, aligned, compute_capability, launch_options, wait_for_inputs
from .pointwise import add_terms, apply_gate
from .tiles import Tile

# From the shortest to the tallest. None of them should change a bit of the result.
_DENSE_TILES = (
    Tile(tokens=16, channels=32, depth=128, warps=4, stages=4),
    Tile(tokens=64, channels=128, depth=64, warps=4, stages=4),
    Tile(tokens=128, channels=128, depth=64, warps=8, stages=3),
)
_HOPPER_TILE = Tile(tokens=128, channels=256, depth=64, warps=8, stages=3)
# Each group's products take as many registers as the sums.
_BLOCK_TILES = (
    Tile(tokens=16, channels=32, depth=128, warps=2, stages=4),
    Tile(tokens=64, channels=64, depth=128, warps=4, stages=3),
    Tile(tokens=64, channels=128, depth=128, warps=8, stages=2),
)
_PLAIN_TILE = Tile(tokens=16, channels=32, depth=32, warps=4, stages=2)  # with no tensor cores
TILE_HEIGHTS = tuple(tile.tokens for tile in _DENSE_TILES)


class Members(NamedTuple):
    """The choices that fell on each expert, in any order. A choice is `token * top_k + rank`."""

    counts: Tensor  # int32 [experts]
    choices: Tensor  # int32 [experts, tokens]


def choose_tile(rows: int, stack: RowMatrix) -> Tile:
    """Returns the tallest tile of which `rows`, the mean for each matrix, fill half or more."""
    capability = compute_capability()
    if stack.dtype == torch.float32 or 0 < capability < AMPERE:
        return _PLAIN_TILE
    shortest, middle, tallest = _BLOCK_TILES if stack.blocks else _DENSE_TILES
    if rows <= middle.tokens // 2:
        return shortest
    if rows <= middle.tokens:
        return middle
    return _HOPPER_TILE if capability == HOPPER and not stack.is_quantized else tallest


def with_channels_last(matrix: RowMatrix) -> RowMatrix:
    """Returns the same matrix, with the strides that the kernel expects of its blocks' scales."""
    blocks = matrix.blocks
    if blocks is None:
        return matrix
    of_rows = blocks.scales.row_scales
    scales = blocks.scales.map(lambda each: each if each is of_rows else each.mT.contiguous().mT)
    return matrix._replace(blocks=blocks._replace(scales=scales))


@triton.jit
def _products(
    x_rows: tl.tensor,
    is_real: tl.tensor,
    weight_rows: tl.tensor,
    num_inputs: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns float32 `[rows, channels]` products with dense or int8 weights."""
    sums = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for step in range(tl.cdiv(num_inputs, DEPTH)):
        inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        inside = inputs < num_inputs
        values = tl.load(x_rows + inputs, mask=is_real[:, None] & inside, other=0.0)
        factors = tl.load(weight_rows + inputs, mask=inside, other=0)
        sums = tl.dot(values, tl.trans(factors.to(values.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["num_tokens"])
def _stack_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    row_scales: tl.tensor,
    high_bits: tl.tensor,
    block_scales: tl.tensor,
    block_mins: tl.tensor,
    group_scales: tl.tensor,
    group_mins: tl.tensor,
    terms: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    MATRICES: tl.constexpr,
    PADDED_MATRICES: tl.constexpr,
    SHARING: tl.constexpr,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Computes some channels of a tile of rows that share a matrix.

    `SHARING` neighbouring rows of `out` read one row of `x`.
    """
    PER_OUTPUT: tl.constexpr = 1 + GATED
    OUTPUTS: tl.constexpr = CHANNELS // PER_OUTPUT
    num_channels = num_outputs * PER_OUTPUT
    channel_tiles = tl.cdiv(num_channels, CHANNELS)
    channel_tile = tl.program_id(0) % channel_tiles
    row_tile = tl.program_id(0) // channel_tiles
    wait_for_inputs(CHAINED)

    if counts is None:  # every token has one row for each matrix
        token_tiles = tl.cdiv(num_tokens, ROWS)
        matrix = row_tile // token_tiles
        tokens = row_tile % token_tiles * ROWS + tl.arange(0, ROWS)
        is_real = tokens < num_tokens
        rows = tokens * MATRICES + matrix
    else:  # the experts' tiles are numbered one after another
        experts = tl.arange(0, PADDED_MATRICES)
        tiles_each = tl.cdiv(tl.load(counts + experts, mask=experts < MATRICES, other=0), ROWS)
        is_earlier = tl.cumsum(tiles_each) <= row_tile
        matrix = tl.sum(is_earlier.to(tl.int32))
        if matrix >= MATRICES:
            return
        places = (row_tile - tl.sum(tl.where(is_earlier, tiles_each, 0))) * ROWS
        places += tl.arange(0, ROWS)
        is_real = places < tl.load(counts + matrix)
        rows = tl.load(choices + matrix * num_tokens + places, mask=is_real, other=0)

    # Channels past the end repeat the last one, and are not stored.
    own_channels = tl.minimum(channel_tile * CHANNELS + tl.arange(0, CHANNELS), num_channels - 1)
    channels = matrix.to(tl.int64) * num_channels + own_channels
    # So do rows, which repeat the first.
    x_rows = x + tl.where(is_real, rows // SHARING, 0).to(tl.int64)[:, None] * num_inputs
    if block_scales is None:
        sums = _products(
            x_rows, is_real, weights + channels[:, None] * num_inputs, num_inputs, DEPTH
        )
    else:
        sums = block_products(
            x_rows,
            matrix.to(tl.int64),
            own_channels,
            num_channels,
            num_inputs,
            weights,
            high_bits,
            block_scales,
            block_mins,
            group_scales,
            group_mins,
            LAYOUT,
            WHOLE_STEPS,
        )

    if row_scales is not None:
        sums *= tl.load(row_scales + channels)[None, :]
    if terms is not None:
        columns = channel_tile * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        own_terms = terms + rows.to(tl.int64)[:, None] * num_channels + columns
        sums = add_terms(sums, own_terms, is_real[:, None] & (columns < num_channels))
    if biases is not None:
        sums += tl.load(biases + channels)[None, :]
    if GATED:
        gates, ups = tl.split(tl.reshape(sums, (ROWS, OUTPUTS, 2)))
        sums = apply_gate(gates, ups, GATE)
    outputs = channel_tile * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    targets = out + rows.to(tl.int64)[:, None] * num_outputs + outputs
    tl.store(
        targets, sums.to(out.dtype.element_ty), mask=is_real[:, None] & (outputs < num_outputs)
    )


def multiply_by_head(
    x: Tensor, stack: RowMatrix, tile: Tile, gate: Gate = SILU, terms: Tensor | None = None
) -> Tensor:
    """Returns the product of each of a row's heads with its own matrix, side by side.

    `terms` are added to the products before the gate.
    """
    num_tokens = x.shape[0]
    num_heads, num_channels, _ = stack.stored.shape
    out = x.new_empty(num_tokens, num_heads * num_channels // (1 + stack.gated))
    row_tiles = num_heads * triton.cdiv(num_tokens, tile.tokens)
    _launch(x, stack, out, tile, row_tiles, num_tokens, gate=gate, terms=terms)
    return out


def multiply_by_expert(
    x: Tensor,
    stack: RowMatrix,
    members: Members,
    top_k: int,
    sharing: int,
    tile: Tile,
    gate: Gate,
    terms: Tensor | None,
) -> Tensor:
    """Returns a row for each choice. `sharing` neighbouring choices read one row of `x`."""
    num_experts, num_tokens = members.choices.shape
    num_choices = num_tokens * top_k
    out = x.new_empty(num_choices, stack.stored.shape[1] // (1 + stack.gated))
    row_tiles = min(num_choices, num_choices // tile.tokens + num_experts)  # for any choices
    _launch(x, stack, out, tile, row_tiles, num_tokens, members, sharing, gate, terms)
    return out


def _launch(
    x: Tensor,
    stack: RowMatrix,
    out: Tensor,
    tile: Tile,
    row_tiles: int,
    num_tokens: int,
    members: Members | None = None,
    sharing: int = 1,
    gate: Gate = SILU,
    terms: Tensor | None = None,
) -> None:
    num_matrices, num_channels, _ = stack.stored.shape
    blocks = stack.blocks
    scales = dict.fromkeys(BlockScales._fields) | {"row_scales": stack.scales}
    if blocks:
        scales = blocks.scales._asdict()
    _stack_kernel[(row_tiles * triton.cdiv(num_channels, tile.channels),)](
        x=aligned(x),
        weights=stack.stored,
        high_bits=blocks.high_bits if blocks else None,
        **scales,
        terms=terms,
        biases=stack.bias,
        out=out,
        counts=members.counts if members else None,
        choices=members.choices if members else None,
        num_tokens=num_tokens,
        num_outputs=num_channels // (1 + stack.gated),
        num_inputs=stack.inputs,
        LAYOUT=Layout.of(blocks) if blocks else None,
        WHOLE_STEPS=stack.inputs % STEP_INPUTS == 0,
        MATRICES=num_matrices,
        PADDED_MATRICES=triton.next_power_of_2(num_matrices),
        SHARING=sharing,
        GATED=stack.gated,
        GATE=gate if stack.gated else SILU,
        ROWS=tile.tokens,
        CHANNELS=tile.channels,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(all_registers=True),
    )
