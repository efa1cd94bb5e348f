"""The kernels of a model with several residual streams, which lie side by side in a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..settings import LEAST_SCORE
from .chain import aligned, launch_options, wait_for_inputs

_TILE = 1024  # columns for each program, where a row has no sum
_LEAST_SCORE = tl.constexpr(LEAST_SCORE)


@triton.jit
def _to_streams_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    stream = tl.program_id(0).to(tl.int64)  # counted through all rows
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    values = tl.load(x + stream // COUNT * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    if gates is not None:
        values *= 2 * tl.sigmoid(tl.load(gates + stream).to(tl.float32))
    if residual is not None:
        values += tl.load(residual + stream * WIDTH + columns, mask=mask, other=0.0)
    tl.store(out + stream * WIDTH + columns, values, mask=mask)


def to_streams(x: Tensor, count: int, gates: Tensor | None, residual: Tensor | None) -> Tensor:
    num_rows, width = x.shape
    out = x.new_empty((num_rows, count * width), dtype=torch.float32)
    _to_streams_kernel[(num_rows * count, triton.cdiv(width, _TILE))](
        x=aligned(x),
        gates=None if gates is None else aligned(gates),
        residual=None if residual is None else aligned(residual),
        out=out,
        COUNT=count,
        WIDTH=width,
        TILE=_TILE,
        **launch_options(),
    )
    return out


@triton.jit
def _mix_streams_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    total = tl.zeros((TILE,), tl.float32)
    for stream in tl.static_range(COUNT):
        offsets = (row * COUNT + stream) * WIDTH + columns
        values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
        logits = tl.load(gates + offsets, mask=mask, other=0.0).to(tl.float32)
        total = tl.fma(values, tl.sigmoid(logits), total)
    tl.store(out + row * WIDTH + columns, total, mask=mask)


def mix_streams(x: Tensor, gates: Tensor, count: int) -> Tensor:
    width = x.shape[1] // count
    out = x.new_empty((len(x), width), dtype=torch.float32)
    _mix_streams_kernel[(len(x), triton.cdiv(width, _TILE))](
        x=aligned(x),
        gates=aligned(gates),
        out=out,
        COUNT=count,
        WIDTH=width,
        TILE=_TILE,
        **launch_options(),
    )
    return out


@triton.jit
def _stream_scores_kernel(
    keys: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    stream = tl.program_id(0).to(tl.int64)  # counted through all rows
    columns = tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    key = tl.load(keys + stream * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    query = tl.load(queries + stream * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    score = tl.sum(key * query) * WIDTH**-0.5
    size = tl.sqrt(tl.maximum(tl.abs(score), _LEAST_SCORE, propagate_nan=tl.PropagateNan.ALL))
    tl.store(out + stream, tl.where(score == 0, 0.0, tl.where(score < 0, -size, size)))


def stream_scores(keys: Tensor, queries: Tensor, count: int) -> Tensor:
    width = keys.shape[1] // count
    out = keys.new_empty((len(keys), count), dtype=torch.float32)
    _stream_scores_kernel[(out.numel(),)](
        keys=aligned(keys),
        queries=aligned(queries),
        out=out,
        WIDTH=width,
        TILE=triton.next_power_of_2(width),
        **launch_options(),
    )
    return out
