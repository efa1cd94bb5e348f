"""A matmul whose rows do not depend on each other.

Each output has one float32 accumulator, which walks the inputs in order whatever the tile.
Adapters' terms, the bias, the gate and the residual are applied to that sum before it is rounded.

The sizes are not compile-time constants. So matrices share their compiled kernels, and the compiler
cannot unroll a loop of one step and then start the accumulator from the bias.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..settings import SILU, Gate
from . import multiprocessor_count
from .chain import ALIGNMENT, aligned, launch_options, prefetch, wait_for_inputs
from .pointwise import add_terms, apply_gate
from .tiles import Tile

_BAND = tl.constexpr(8)  # token tiles that run side by side, and so share weights in the L2 cache
_PREFETCH_BYTES = 16 * 2**20  # of one matrix; the L2 cache must also hold the matrix before it
_WARP_SIZE = 32
_WIDE_TILE_SUMS = 128 * 128


@triton.jit
def _locate(
    index: tl.tensor, token_tiles: tl.tensor, channel_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's place among the tokens and among the channels, counted in tiles."""
    band_size = _BAND * channel_tiles
    band_start = index // band_size * _BAND
    height = tl.minimum(token_tiles - band_start, _BAND)
    within = index % band_size
    return band_start + within % height, within // height


@triton.jit
def _finish(
    sums: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    first_token: tl.tensor,
    first_channel: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """Applies the terms, bias, gate and residual to `[tokens, channels]` sums, and stores them."""
    TOKENS: tl.constexpr = sums.shape[0]
    CHANNELS: tl.constexpr = sums.shape[1]
    PER_OUTPUT: tl.constexpr = 1 + GATED
    OUTPUTS: tl.constexpr = CHANNELS // PER_OUTPUT

    rows = tl.arange(0, TOKENS)[:, None]
    num_channels = num_outputs * PER_OUTPUT
    if terms is not None:
        columns = tl.multiple_of(first_channel, CHANNELS) + tl.arange(0, CHANNELS)[None, :]
        inside = (rows < num_tokens - first_token) & (columns < num_channels)
        terms += first_token.to(tl.int64) * num_channels
        sums = add_terms(sums, terms + (rows * num_channels + columns), inside)
    if bias is not None:
        channels = first_channel + tl.arange(0, CHANNELS)
        sums += tl.load(bias + channels, mask=channels < num_channels)[None, :]
    if GATED:
        gates, ups = tl.split(tl.reshape(sums, (TOKENS, OUTPUTS, 2)))
        sums = apply_gate(gates, ups, GATE)

    outputs = tl.multiple_of(first_channel // PER_OUTPUT, OUTPUTS) + tl.arange(0, OUTPUTS)[None, :]
    mask = (rows < num_tokens - first_token) & (outputs < num_outputs)
    start = first_token.to(tl.int64) * num_outputs
    offsets = rows * num_outputs + outputs
    if residual is not None:
        sums += tl.load(residual + start + offsets, mask=mask)
    tl.store(out + start + offsets, sums.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["num_tokens", "prefetch_bytes"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    terms: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    prefetch_bytes: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    PREFETCH_PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    num_channels = num_outputs * (1 + GATED)
    token_tile, channel_tile = _locate(
        tl.program_id(0), tl.cdiv(num_tokens, TOKENS), tl.cdiv(num_channels, CHANNELS)
    )
    first_token = token_tile * TOKENS
    first_channel = channel_tile * CHANNELS
    tokens = first_token + tl.arange(0, TOKENS)[:, None]
    # Channels past the end repeat the last one, and are not stored.
    channels = tl.minimum(first_channel + tl.arange(0, CHANNELS), num_channels - 1)[:, None]
    x_rows = x + tokens.to(tl.int64) * num_inputs
    weight_rows = weight + channels.to(tl.int64) * num_inputs

    if (token_tile == 0) & (prefetch_bytes > 0):
        prefetch(weight_rows, prefetch_bytes, PREFETCH_PARTS, CHAINED)
    wait_for_inputs(CHAINED)

    sums = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for step in range(tl.cdiv(num_inputs, DEPTH)):
        inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        if WHOLE_STEPS:
            values = tl.load(x_rows + inputs, mask=tokens < num_tokens, other=0.0)
            weights = tl.load(weight_rows + inputs)
        else:
            inside = inputs < num_inputs
            values = tl.load(x_rows + inputs, mask=(tokens < num_tokens) & inside, other=0.0)
            weights = tl.load(weight_rows + inputs, mask=inside, other=0.0)
        sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
    _finish(
        sums,
        terms,
        bias,
        residual,
        out,
        first_token,
        first_channel,
        num_tokens,
        num_outputs,
        GATED,
        GATE,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _persistent_linear_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    terms: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each program takes many tiles, and loads the next one's operands while it stores the last."""
    HALF: tl.constexpr = CHANNELS // 2
    token_tiles = tl.cdiv(num_tokens, TOKENS)
    channel_tiles = tl.cdiv(num_outputs * (1 + GATED), CHANNELS)
    num_tiles = token_tiles * channel_tiles
    num_steps = tl.cdiv(num_inputs, DEPTH)
    wait_for_inputs(CHAINED)

    for index in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        token_tile, channel_tile = _locate(index, token_tiles, channel_tiles)
        token = token_tile * TOKENS
        channel = channel_tile * CHANNELS
        sums = tl.zeros((TOKENS, CHANNELS), tl.float32)
        for step in range(num_steps):
            values = x.load([token, step * DEPTH])  # TMA reads zeros past the ends
            weights = weight.load([channel, step * DEPTH])
            sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")

        # Finishing in halves takes fewer registers and less shared memory.
        left, right = tl.split(tl.permute(tl.reshape(sums, (TOKENS, 2, HALF)), (0, 2, 1)))
        _finish(
            left, terms, bias, residual, out, token, channel, num_tokens, num_outputs, GATED, GATE
        )
        _finish(
            right,
            terms,
            bias,
            residual,
            out,
            token,
            channel + HALF,
            num_tokens,
            num_outputs,
            GATED,
            GATE,
        )


def linear(
    x: Tensor,
    weight: Tensor,
    tile: Tile,
    *,
    terms: Tensor | None = None,
    bias: Tensor | None = None,
    gated: bool = False,
    gate: Gate = SILU,
    residual: Tensor | None = None,
    persistent_programs: int | None = None,
) -> Tensor:
    """Returns `x @ weight.T + terms + bias` in the type of `x`, or its float32 sum with `residual`.

    The channels of a gated matrix alternate between gate and up, and each pair gives one output.
    The bias and the residual are float32. A persistent tile has a program for each multiprocessor,
    unless `persistent_programs` is given.
    """
    num_tokens = x.shape[0]
    num_channels, num_inputs = weight.shape
    num_outputs = num_channels // 2 if gated else num_channels
    dtype = x.dtype
    if residual is not None:
        residual = aligned(residual)
        dtype = torch.float32
    out = x.new_empty((num_tokens, num_outputs), dtype=dtype)
    if num_tokens == 0:
        return out

    if bias is not None:
        bias = aligned(bias)
    x = aligned(x)
    weight = aligned(weight)
    num_tiles = triton.cdiv(num_tokens, tile.tokens) * triton.cdiv(num_channels, tile.channels)
    shared = {
        "terms": terms,
        "bias": bias,
        "residual": residual,
        "out": out,
        "num_tokens": num_tokens,
        "num_outputs": num_outputs,
        "num_inputs": num_inputs,
        "GATED": gated,
        "GATE": gate if gated else SILU,
        "TOKENS": tile.tokens,
        "CHANNELS": tile.channels,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        # A narrow tile has registers to spare, and would be made to spill a few.
        **launch_options(all_registers=tile.tokens * tile.channels < _WIDE_TILE_SUMS),
    }
    if tile.persistent:
        num_programs = persistent_programs or multiprocessor_count(x.device)
        # Descriptors that are made on the host are plain arguments, so a graph can record them.
        _persistent_linear_kernel[(min(num_tiles, num_programs),)](
            x=TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth]),
            weight=TensorDescriptor.from_tensor(weight, [tile.channels, tile.depth]),
            **shared,
        )
    else:
        parts = max(1, tile.warps * _WARP_SIZE // tile.channels)  # one for each thread
        _linear_kernel[(num_tiles,)](
            x=x,
            weight=weight,
            prefetch_bytes=prefetch_bytes(weight, parts),
            WHOLE_STEPS=num_inputs % tile.depth == 0,
            PREFETCH_PARTS=parts,
            **shared,
        )
    return out


def prefetch_bytes(weight: Tensor, parts: int) -> int:
    """Returns the size of each of the parts that are prefetched from the start of every row."""
    num_channels, num_inputs = weight.shape
    row_bytes = num_inputs * weight.element_size()
    if row_bytes % ALIGNMENT:
        return 0
    wanted = min(row_bytes, _PREFETCH_BYTES // num_channels)
    return wanted // parts // ALIGNMENT * ALIGNMENT
