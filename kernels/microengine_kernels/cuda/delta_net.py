"""Gated DeltaNet and Mamba-2 in three kernels. `settings.DeltaNet` describes them.

Prompts, replies and drafts all go through one loop of one compiled kernel, a token at a time, so
they get the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Batch
from ..settings import MAX_STATE_DRAFTS, DeltaNet
from .chain import aligned, launch_options, wait_for_inputs
from .convolution import PAGING, convolved, paging_of

_MAX_DRAFTS = tl.constexpr(MAX_STATE_DRAFTS)
_TILE_COLUMNS = tl.constexpr(16)  # so few that one warp holds them, and needs no barrier
_LENGTH_EPS = tl.constexpr(1e-6)
_SOFTPLUS_THRESHOLD = tl.constexpr(20.0)  # above it, softplus(x) rounds to x


class _Sizes(NamedTuple):
    """A layer's sizes, as `settings.DeltaNet` names them, and the tiles that hold a head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int
    value_width: int
    mixed_width: int
    prepared_width: int
    history_length: int
    history_start: int
    drafts_start: int
    count_index: int
    state_size: int
    sigmoid_gates: bool
    is_mamba: bool
    key_tile: int
    head_tile: int  # for a query, a key or a value


@triton.jit
def _head_columns(head: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a head's columns and their mask. Heads count queries, then keys, then values."""
    value_head = head - 2 * SIZES.key_heads
    values_start = SIZES.mixed_width - SIZES.value_width
    first = tl.where(
        value_head < 0, head * SIZES.key_dim, values_start + value_head * SIZES.value_dim
    )
    dims = tl.arange(0, SIZES.head_tile)
    return first + dims, dims < tl.where(value_head < 0, SIZES.key_dim, SIZES.value_dim)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """It stays precise where it is small, since Mamba's rates are."""
    power = tl.exp(tl.minimum(x, _SOFTPLUS_THRESHOLD))
    series = power * (1 - power * (0.5 - power / 3))
    return tl.where(x > _SOFTPLUS_THRESHOLD, x, tl.where(power < 0.02, series, tl.log(1 + power)))


@triton.jit(do_not_specialize=PAGING)
def _prepare_kernel(
    x: tl.tensor,
    prepared: tl.tensor,
    states: tl.tensor,
    convolution: tl.tensor,
    convolution_bias: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    query_start_loc: tl.tensor,
    known_lens: tl.tensor,
    state_slots: tl.tensor,
    SIZES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Makes one head of one token ready for the matrices."""
    INPUT_WIDTH: tl.constexpr = SIZES.prepared_width + SIZES.value_width
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    columns, mask = _head_columns(head, SIZES)
    wait_for_inputs(CHAINED)

    seq = tl.load(seq_indices + token)
    position = tl.load(positions + token)
    rows_before = token - tl.load(query_start_loc + seq)
    history = states + tl.load(state_slots + seq).to(tl.int64) * SIZES.state_size
    history += SIZES.history_start + columns

    total = convolved(
        x + token * INPUT_WIDTH + columns,
        history,
        convolution + columns,
        mask,
        position,
        rows_before,
        INPUT_WIDTH,
        SIZES.mixed_width,
        SIZES.num_taps,
        DILATION=1,
    )
    if convolution_bias is not None:
        total += tl.load(convolution_bias + columns, mask=mask, other=0.0)
    total *= tl.sigmoid(total)

    row = prepared + token * SIZES.prepared_width
    value_head = head - 2 * SIZES.key_heads
    if value_head < 0:
        if not SIZES.is_mamba:
            length = tl.where(head < SIZES.key_heads, SIZES.key_dim**-0.5, 1.0)
            total *= tl.rsqrt(tl.sum(total * total) + _LENGTH_EPS) * length
    else:
        given = x + token * INPUT_WIDTH + SIZES.mixed_width + SIZES.value_width + value_head
        step = tl.load(given + SIZES.value_heads).to(tl.float32) + tl.load(
            decay_biases + value_head
        )
        softplus = _softplus(step)
        decay = tl.exp(-tl.load(decay_rates + value_head) * softplus)
        rate = softplus if SIZES.is_mamba else tl.sigmoid(tl.load(given).to(tl.float32))
        tl.store(row + SIZES.mixed_width + value_head, rate)
        tl.store(row + SIZES.mixed_width + SIZES.value_heads + value_head, decay)
    tl.store(row + columns, total, mask=mask)


@triton.jit
def _load_token(
    row: tl.tensor, head: tl.tensor, value_dims: tl.tensor, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a prepared row's query and key as columns, some of its value, its rate and decay."""
    KEY_WIDTH: tl.constexpr = SIZES.key_heads * SIZES.key_dim
    key_dims = tl.arange(0, SIZES.key_tile)[:, None]
    key_mask = key_dims < SIZES.key_dim
    queries = row + head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + key_dims
    values = row + 2 * KEY_WIDTH + head * SIZES.value_dim + value_dims
    return (
        tl.load(queries, mask=key_mask, other=0.0),
        tl.load(queries + KEY_WIDTH, mask=key_mask, other=0.0),
        tl.load(values, mask=value_dims < SIZES.value_dim, other=0.0),
        tl.load(row + SIZES.mixed_width + head),
        tl.load(row + SIZES.mixed_width + SIZES.value_heads + head),
    )


@triton.jit(do_not_specialize=PAGING)
def _scan_kernel(
    prepared: tl.tensor,
    recalled: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    query_start_loc: tl.tensor,
    known_lens: tl.tensor,
    state_slots: tl.tensor,
    SIZES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Takes some columns of one head's matrix, in registers, through one sequence's rows."""
    PADDED_DIM: tl.constexpr = SIZES.history_start // (SIZES.value_heads * SIZES.key_dim)
    seq = tl.program_id(0)
    head = tl.program_id(1)
    wait_for_inputs(CHAINED)

    first_row = tl.load(query_start_loc + seq).to(tl.int64)
    num_rows = (tl.load(query_start_loc + seq + 1) - first_row).to(tl.int32)
    if num_rows == 0:
        return
    start = tl.load(positions + first_row)
    last_kept = tl.load(known_lens + seq) - start - 1  # drafts must not change the stored state
    state = states + tl.load(state_slots + seq).to(tl.int64) * SIZES.state_size
    behind = start - tl.load(state + SIZES.count_index)
    num_accepted = tl.where((start > 0) & (behind > 0), tl.minimum(behind, _MAX_DRAFTS), 0)
    num_accepted = num_accepted.to(tl.int32)

    key_dims = tl.arange(0, SIZES.key_tile)
    value_dims = tl.program_id(2) * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS)
    key_mask = key_dims < SIZES.key_dim
    value_mask = value_dims < SIZES.value_dim
    value_columns = head * SIZES.value_dim + value_dims
    stored = state + (head * SIZES.key_dim + key_dims[:, None]) * PADDED_DIM + value_dims[None, :]
    rows_to_load = tl.where(start > 0, SIZES.key_dim, 0)
    matrix = tl.load(stored, mask=key_dims[:, None] < rows_to_load, other=0.0)

    # The accepted drafts come first, at negative offsets.
    drafts = state + SIZES.drafts_start + num_accepted * SIZES.prepared_width
    rows = prepared + first_row * SIZES.prepared_width
    row = tl.where(num_accepted > 0, drafts, rows) - num_accepted * SIZES.prepared_width
    token = _load_token(row, head, value_dims, SIZES)
    for offset in range(-num_accepted, num_rows):
        query, key, value, rate, decay = token
        # The next token is on its way while this one is computed.
        ahead = tl.minimum(offset + 1, num_rows - 1)
        row = tl.where(ahead < 0, drafts, rows) + ahead * SIZES.prepared_width
        token = _load_token(row, head, value_dims, SIZES)

        matrix *= decay
        change = value * rate if SIZES.is_mamba else (value - tl.sum(matrix * key, axis=0)) * rate
        matrix = tl.fma(key, change[None, :], matrix)

        result = tl.sum(matrix * query, axis=0)
        out_row = recalled + (first_row + offset) * SIZES.value_width
        if offset >= 0:
            tl.store(out_row + value_columns, result, mask=value_mask)
        if offset == last_kept:
            tl.store(stored, matrix, mask=key_mask[:, None])


@triton.jit(do_not_specialize=PAGING)
def _finish_kernel(
    x: tl.tensor,
    prepared: tl.tensor,
    recalled: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    skips: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    seq_indices: tl.tensor,
    query_start_loc: tl.tensor,
    known_lens: tl.tensor,
    state_slots: tl.tensor,
    SIZES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Writes what later steps need of one head of one token, and applies the gated norm."""
    INPUT_WIDTH: tl.constexpr = SIZES.prepared_width + SIZES.value_width
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    value_head = head - 2 * SIZES.key_heads
    columns, mask = _head_columns(head, SIZES)
    wait_for_inputs(CHAINED)

    seq = tl.load(seq_indices + token)
    position = tl.load(positions + token)
    known = tl.load(known_lens + seq)
    state = states + tl.load(state_slots + seq).to(tl.int64) * SIZES.state_size
    given = x + token * INPUT_WIDTH

    # A later step starts at `known` or after it, and looks a few positions back.
    if position > known - SIZES.num_taps:
        history = state + SIZES.history_start + position % SIZES.history_length * SIZES.mixed_width
        tl.store(history + columns, tl.load(given + columns, mask=mask).to(tl.float32), mask=mask)
    if position >= known:
        row = prepared + token * SIZES.prepared_width
        draft = state + SIZES.drafts_start + (position - known) * SIZES.prepared_width
        tl.store(draft + columns, tl.load(row + columns, mask=mask), mask=mask)
        if value_head >= 0:
            rate_and_decay = SIZES.mixed_width + value_head + tl.arange(0, 2) * SIZES.value_heads
            tl.store(draft + rate_and_decay, tl.load(row + rate_and_decay))
    if (head == 0) & (token == tl.load(query_start_loc + seq)):
        tl.store(state + SIZES.count_index, known.to(tl.float32))

    if value_head >= 0:
        dims = tl.arange(0, SIZES.head_tile)
        own = value_head * SIZES.value_dim + dims
        result = tl.load(recalled + token * SIZES.value_width + own, mask=mask, other=0.0)
        gates = tl.load(given + SIZES.mixed_width + own, mask=mask, other=0.0).to(tl.float32)
        if SIZES.is_mamba:
            values = tl.load(
                prepared + token * SIZES.prepared_width + columns, mask=mask, other=0.0
            )
            result += values * tl.load(skips + value_head)
        else:
            result *= tl.rsqrt(tl.sum(result * result) / SIZES.value_dim + eps)
            result *= tl.load(norm + dims, mask=mask, other=0.0)
        result *= tl.sigmoid(gates) if SIZES.sigmoid_gates else gates * tl.sigmoid(gates)
        tl.store(out + token * SIZES.value_width + own, result.to(out.dtype.element_ty), mask=mask)


def _sizes_of(layer: DeltaNet) -> _Sizes:
    tiles: dict[str, Any] = {
        "num_taps": len(layer.convolution),
        "is_mamba": layer.skips is not None,
        "key_tile": triton.next_power_of_2(layer.key_dim),
        "head_tile": triton.next_power_of_2(max(layer.key_dim, layer.value_dim)),
    }
    named = {name: getattr(layer, name) for name in _Sizes._fields if name not in tiles}
    return _Sizes(**named, **tiles)


def run_delta_net(x: Tensor, layer: DeltaNet, states: Tensor, batch: Batch) -> Tensor:
    paging = batch.attention
    num_tokens = x.shape[0]
    x = aligned(x)
    prepared = x.new_empty((num_tokens, layer.prepared_width), dtype=torch.float32)
    recalled = prepared.new_empty(num_tokens, layer.value_width)
    out = torch.empty_like(recalled, dtype=x.dtype if layer.norm else torch.float32)
    shared = {
        "prepared": prepared,
        "states": states,
        **paging_of(batch),
        "SIZES": _sizes_of(layer),
        "num_warps": 1,
        **launch_options(all_registers=True),
    }

    by_head = (num_tokens, 2 * layer.key_heads + layer.value_heads)
    _prepare_kernel[by_head](
        x=x,
        convolution=layer.convolution,
        convolution_bias=layer.convolution_bias,
        decay_rates=layer.decay_rates,
        decay_biases=layer.decay_biases,
        **shared,
    )
    column_tiles = triton.cdiv(layer.value_dim, _TILE_COLUMNS.value)
    _scan_kernel[(len(paging.state_slots), layer.value_heads, column_tiles)](
        recalled=recalled, **shared
    )
    _finish_kernel[by_head](
        x=x,
        recalled=recalled,
        out=out,
        skips=layer.skips,
        norm=layer.norm.weight if layer.norm else None,
        eps=layer.norm.eps if layer.norm else 0.0,
        **shared,
    )
    return out
