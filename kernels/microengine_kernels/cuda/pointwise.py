"""The Triton kernels that change each value by itself. All compute in float32."""

import enum

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..settings import Gate
from .chain import launch_options, wait_for_inputs

_TILE = 1024  # columns for each program
_NO_LIMIT = tl.constexpr(float("inf"))


class Change(enum.IntEnum):
    """What `change_values` does to each value."""

    SCALE = 0
    SOFT_CAP = 1
    SIGMOID_GATE = 2


_SCALE = tl.constexpr(Change.SCALE.value)
_SOFT_CAP = tl.constexpr(Change.SOFT_CAP.value)


@triton.jit
def apply_gate(gates: tl.tensor, ups: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Joins the halves of a gated product, as a `Gate` says."""
    if GATE.limit != _NO_LIMIT:
        gates = tl.minimum(gates, GATE.limit, propagate_nan=tl.PropagateNan.ALL)
        ups = tl.clamp(ups, -GATE.limit, GATE.limit, propagate_nan=tl.PropagateNan.ALL)
    if GATE.offset != 0:
        ups += GATE.offset
    if GATE.cubic != 0:
        openings = tl.sigmoid(gates * (gates * gates * GATE.cubic + GATE.slope))
    else:
        openings = tl.sigmoid(gates * GATE.slope)
    return gates * openings * ups


@triton.jit
def add_terms(sums: tl.tensor, terms: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Adds what `terms` points to. Where that is 0 a sum keeps its bits, even those of -0."""
    values = tl.load(terms, mask=mask, other=0.0).to(tl.float32)
    return tl.where(values == 0, sums, sums + values)


@triton.jit
def _gate_kernel(
    all_gates: tl.tensor,
    all_ups: tl.tensor,
    out: tl.tensor,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    if all_ups is None:  # they come in turn
        pairs = all_gates + 2 * (row * WIDTH + columns[:, None]) + tl.arange(0, 2)[None, :]
        gates, ups = tl.split(tl.load(pairs, mask=mask[:, None], other=0.0).to(tl.float32))
    else:
        gates = tl.load(all_gates + row * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
        ups = tl.load(all_ups + row * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    result = apply_gate(gates, ups, GATE)
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=mask)


def join_halves(gate_up: Tensor, gate: Gate) -> Tensor:
    """Applies a gate to rows that hold the gate's products and the up projection's in turn."""
    return apply_gates(gate_up, None, gate)


def apply_gates(gates: Tensor, ups: Tensor | None, gate: Gate) -> Tensor:
    num_rows = len(gates)
    width = gates.shape[1] // (2 if ups is None else 1)
    out = gates.new_empty(num_rows, width)
    _gate_kernel[(num_rows, triton.cdiv(width, _TILE))](
        all_gates=gates,
        all_ups=ups,
        out=out,
        GATE=gate,
        WIDTH=width,
        TILE=_TILE,
        **launch_options(),
    )
    return out


@triton.jit
def _change_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    amount: tl.tensor,
    CHANGE: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    wait_for_inputs(CHAINED)

    values = tl.load(x + row * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    if CHANGE == _SCALE:
        values *= amount
    elif CHANGE == _SOFT_CAP:
        values = tl.fma(tl.sigmoid(values * (2 / amount)), 2.0, -1.0) * amount
    else:
        logits = tl.load(
            gates + row * GATES_WIDTH + columns // (WIDTH // GATES_WIDTH), mask=mask, other=0.0
        )
        values *= tl.sigmoid(logits.to(tl.float32))
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), mask=mask)


def change_values(
    x: Tensor, change: Change, *, amount: float = 1.0, gates: Tensor | None = None
) -> Tensor:
    """Returns the changed values. Gated ones keep their type for a matmul, and others widen."""
    num_rows, width = x.shape
    out = x.new_empty(x.shape, dtype=torch.float32 if gates is None else x.dtype)
    _change_kernel[(num_rows, triton.cdiv(width, _TILE))](
        x=x,
        gates=gates,
        out=out,
        amount=float(amount),
        CHANGE=change.value,
        WIDTH=width,
        GATES_WIDTH=0 if gates is None else gates.shape[1],
        TILE=_TILE,
        **launch_options(),
    )
    return out
