"""The gated delta rule in Triton. A program holds some columns of one head's state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from . import launching_on
from .chain import launch_options, wait_for_inputs

_TILE_COLUMNS = 32

# The columns of `runs`, which has a row for each sequence.
_FIRST_ROW = tl.constexpr(0)
_NUM_ROWS = tl.constexpr(1)
_NUM_KEPT = tl.constexpr(2)  # how many of the rows the stored state takes in
_STATE_SLOT = tl.constexpr(3)
_RUN_SIZE = tl.constexpr(4)


@triton.jit(do_not_specialize=["runs"])
def _delta_rule_kernel(
    inputs: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # A row of `inputs` holds queries, keys, values, decays and rates, side by side.
    KEYS_START: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES_START: tl.constexpr = 2 * KEYS_START
    OUT_WIDTH: tl.constexpr = VALUE_HEADS * VALUE_DIM
    DECAYS_START: tl.constexpr = VALUES_START + OUT_WIDTH
    RATES_START: tl.constexpr = DECAYS_START + VALUE_HEADS
    INPUT_WIDTH: tl.constexpr = RATES_START + VALUE_HEADS

    wait_for_inputs(CHAINED)
    run = runs + tl.program_id(0) * _RUN_SIZE
    first_row = tl.load(run + _FIRST_ROW).to(tl.int64)
    num_rows = tl.load(run + _NUM_ROWS)
    num_kept = tl.load(run + _NUM_KEPT)
    if num_rows == 0:
        return
    state_slot = tl.load(run + _STATE_SLOT).to(tl.int64)

    head = tl.program_id(1)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    key_dims = tl.arange(0, TILE_ROWS)
    value_dims = tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    key_mask = key_dims < KEY_DIM
    value_mask = value_dims < VALUE_DIM

    state_rows = (state_slot * VALUE_HEADS + head) * KEY_DIM + key_dims[:, None]
    state_pointers = states + state_rows * VALUE_DIM + value_dims[None, :]
    state_mask = (key_dims[:, None] < KEY_DIM) & (value_dims[None, :] < VALUE_DIM)
    state = tl.load(state_pointers, mask=state_mask, other=0.0)

    for step in range(num_rows):
        row = inputs + (first_row + step) * INPUT_WIDTH
        query_pointers = row + key_head * KEY_DIM + key_dims
        value_pointers = row + VALUES_START + head * VALUE_DIM + value_dims
        query = tl.load(query_pointers, mask=key_mask, other=0.0)
        key = tl.load(query_pointers + KEYS_START, mask=key_mask, other=0.0)
        value = tl.load(value_pointers, mask=value_mask, other=0.0)

        state *= tl.load(row + DECAYS_START + head)
        error = value - tl.sum(state * key[:, None], axis=0)
        change = error * tl.load(row + RATES_START + head)
        state = tl.fma(key[:, None], change[None, :], state)

        result = tl.sum(state * query[:, None], axis=0)
        out_row = out + (first_row + step) * OUT_WIDTH
        tl.store(out_row + head * VALUE_DIM + value_dims, result, mask=value_mask)
        if step == num_kept - 1:
            tl.store(state_pointers, state, mask=state_mask)


def scan(inputs: Tensor, runs: Tensor, states: Tensor, out: Tensor, key_heads: int) -> None:
    """Runs the rule over each sequence's rows, filling `out` and updating `states`.

    `microengine_kernels.delta_rule` describes the arguments.
    """
    _, value_heads, key_dim, value_dim = states.shape
    grid = (runs.shape[0], value_heads, triton.cdiv(value_dim, _TILE_COLUMNS))
    with launching_on(inputs.device):
        _delta_rule_kernel[grid](
            inputs=inputs,
            runs=runs,
            states=states,
            out=out,
            KEY_HEADS=key_heads,
            VALUE_HEADS=value_heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            TILE_ROWS=triton.next_power_of_2(key_dim),
            TILE_COLUMNS=_TILE_COLUMNS,
            **launch_options(),
        )
