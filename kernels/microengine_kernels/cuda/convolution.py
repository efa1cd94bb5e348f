"""A causal convolution, whose earlier inputs are in the batch or in a sequence's history."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Batch
from ..settings import MAX_STATE_DRAFTS, Convolution
from .chain import aligned, launch_options, wait_for_inputs

_TILE = 512  # columns for each program
_MAX_DRAFTS = tl.constexpr(MAX_STATE_DRAFTS)
PAGING = ["positions", "seq_indices", "query_start_loc", "known_lens", "state_slots"]


def paging_of(batch: Batch) -> dict[str, Tensor]:
    """Returns the arguments that `PAGING` names."""
    return {"positions": batch.positions} | {
        name: getattr(batch.attention, name) for name in PAGING[1:]
    }


@triton.jit
def convolved(
    given: tl.tensor,
    history: tl.tensor,
    weights: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    rows_before: tl.tensor,
    INPUT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    """Convolves some columns of one token.

    The first three point to those columns of the token's input, of its history's first row, and of
    the oldest tap. `rows_before` counts the rows that its sequence has before it in the batch.
    """
    LENGTH: tl.constexpr = (NUM_TAPS - 1) * DILATION + _MAX_DRAFTS
    rows_before += tl.zeros(mask.shape, tl.int64)
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        back = (NUM_TAPS - 1 - tap) * DILATION
        in_batch = back <= rows_before
        recent = tl.load(given - back * INPUT_WIDTH, mask=mask & in_batch, other=0.0)
        ring_row = tl.maximum(position - back, 0) % LENGTH
        in_history = mask & (rows_before < tl.where(back <= position, back, 0))
        earlier = tl.load(history + ring_row * WIDTH, mask=in_history, other=0.0)
        weight = tl.load(weights + tap * WIDTH, mask=mask, other=0.0)
        total = tl.fma(tl.where(in_batch, recent.to(tl.float32), earlier), weight, total)
    return total


@triton.jit(do_not_specialize=PAGING)
def _convolution_kernel(
    x: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    query_start_loc: tl.tensor,
    known_lens: tl.tensor,
    state_slots: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Convolves some columns of one token or, with no `out`, keeps them for a later step."""
    REACH: tl.constexpr = (NUM_TAPS - 1) * DILATION
    LENGTH: tl.constexpr = REACH + _MAX_DRAFTS
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    seq = tl.load(seq_indices + token)
    position = tl.load(positions + token)
    given = x + token * WIDTH + columns
    history = states + tl.load(state_slots + seq).to(tl.int64) * (LENGTH * WIDTH) + columns
    if out is None:
        if position >= tl.load(known_lens + seq) - REACH:
            values = tl.load(given, mask=mask).to(tl.float32)
            tl.store(history + position % LENGTH * WIDTH, values, mask=mask)
    else:
        rows_before = token - tl.load(query_start_loc + seq)
        total = convolved(
            given,
            history,
            weights + columns,
            mask,
            position,
            rows_before,
            WIDTH,
            WIDTH,
            NUM_TAPS,
            DILATION,
        )
        if bias is not None:
            total += tl.load(bias + columns, mask=mask, other=0.0)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + token * WIDTH + columns, total, mask=mask)


def convolve(x: Tensor, layer: Convolution, states: Tensor, batch: Batch) -> Tensor:
    num_tokens, width = x.shape
    x = aligned(x)
    out = torch.empty_like(x, dtype=torch.float32)
    for target in (out, None):  # every token must have read the history before any writes to it
        _convolution_kernel[(num_tokens, triton.cdiv(width, _TILE))](
            x=x,
            out=target,
            states=states,
            weights=layer.weights,
            bias=layer.bias,
            WIDTH=width,
            NUM_TAPS=len(layer.weights),
            DILATION=layer.dilation,
            SILU=layer.silu,
            TILE=_TILE,
            **paging_of(batch),
            **launch_options(),
        )
    return out
