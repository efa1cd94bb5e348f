"""The gated delta rule in Triton. A program holds some columns of one head's state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from . import launching_on


@triton.jit(do_not_specialize=["runs"])
def _delta_rule_kernel(
    inputs: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    run, head = runs + 4 * tl.program_id(0), tl.program_id(1)
    first, count, kept = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2)
    if count == 0:
        return
    rows, columns = (
        tl.arange(0, BLOCK_KEY),
        tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE),
    )
    cells = (
        states
        + ((tl.load(run + 3).to(tl.int64) * HEADS + head) * KEY_DIM + rows[:, None]) * VALUE_DIM
        + columns[None, :]
    )
    real = (rows[:, None] < KEY_DIM) & (columns[None, :] < VALUE_DIM)
    state = tl.load(cells, real, other=0.0)
    for turn in range(count):
        x = inputs + (first + turn) * (2 * KEYS + VALUES + 2 * HEADS)
        query_at = x + head // (HEADS // KEY_HEADS) * KEY_DIM + rows
        query, key = (
            tl.load(query_at, rows < KEY_DIM, other=0.0),
            tl.load(query_at + KEYS, rows < KEY_DIM, other=0.0),
        )
        value = tl.load(x + 2 * KEYS + head * VALUE_DIM + columns, columns < VALUE_DIM, other=0.0)
        state *= tl.load(x + 2 * KEYS + VALUES + head)
        change = (value - tl.sum(state * key[:, None], axis=0)) * tl.load(
            x + 2 * KEYS + VALUES + HEADS + head
        )
        state += key[:, None] * change[None, :]
        result = tl.sum(state * query[:, None], axis=0)
        tl.store(
            out + (first + turn) * VALUES + head * VALUE_DIM + columns, result, columns < VALUE_DIM
        )
        if turn == kept - 1:
            tl.store(cells, state, real)


def scan(inputs: Tensor, runs: Tensor, states: Tensor, out: Tensor, key_heads: int) -> None:
    _, heads, key_dim, value_dim = states.shape
    with launching_on(inputs.device):
        _delta_rule_kernel[(runs.shape[0], heads, triton.cdiv(value_dim, 32))](
            inputs,
            runs,
            states,
            out,
            key_heads,
            heads,
            key_dim,
            value_dim,
            triton.next_power_of_2(key_dim),
            32,
        )
