"""The gated delta rule over a batch of sequences, each with a state of its own."""

import torch
from torch import Tensor

from . import cuda
from .cpu.native import CpuKernels, address


def delta_rule(
    inputs: Tensor,
    runs: Tensor,
    states: Tensor,
    key_heads: int,
    most_rows: int,
    kernels: CpuKernels | None,
) -> Tensor:
    """Returns `[rows, value_heads * value_dim]`, which is undefined for rows outside every run.

    `inputs` is float32, with each row's queries, keys, values, decays and rates side by side. `runs` is int32
    `[seqs, 4]`: the first row, the number of rows, how many of those the state keeps, and its seat in `states`,
    which is `[seats, value_heads, key_dim, value_dim]`.
    """
    _, value_heads, key_dim, value_dim = states.shape
    out = inputs.new_empty(inputs.shape[0], value_heads * value_dim)
    if cuda.runs_triton(inputs.device):
        from .cuda.delta_rule import scan

        scan(inputs, runs, states, out, key_heads)
    elif kernels is not None and inputs.is_cpu:
        floats = [address(tensor, torch.float32) for tensor in (inputs, states, out)]
        sizes = runs.shape[0], key_heads, value_heads, key_dim, value_dim
        kernels.module.delta_rule(kernels.pool, *floats, address(runs, torch.int32), *sizes)
    else:
        return _reference(inputs, runs, states, key_heads, most_rows)
    return out


def _reference(
    inputs: Tensor, runs: Tensor, states: Tensor, key_heads: int, most_rows: int
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    first, count, kept, seats = runs.long().unbind(1)
    out = inputs.new_empty(
        inputs.shape[0] + 1, heads * value_dim
    )  # the last row takes what is not wanted
    state = saved = states[seats]
    for turn in range(most_rows):
        row = (first + turn).clamp(max=inputs.shape[0] - 1)
        query, key, value, decay, rate = inputs[row].split(
            [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads], 1
        )
        query, key = (
            x.reshape(-1, key_heads, key_dim, 1).repeat_interleave(heads // key_heads, 1)
            for x in (query, key)
        )
        state = state * decay[..., None, None]
        change = (value.reshape(-1, heads, value_dim) - (state * key).sum(2)) * rate[..., None]
        state = state + key * change[:, :, None]
        out[torch.where(turn < count, row, inputs.shape[0])] = (state * query).sum(2).flatten(1)
        saved = torch.where((turn < kept)[:, None, None, None], state, saved)
    states[seats] = saved
    return out[:-1]
