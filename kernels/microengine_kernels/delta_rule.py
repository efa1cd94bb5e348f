"""The gated delta rule over a batch of sequences, each with a state of its own."""

import torch
from torch import Tensor

from . import cuda
from .cpu.native import CpuKernels, address
from .reference import delta_rule as reference_delta_rule


def delta_rule(
    inputs: Tensor,
    runs: Tensor,
    states: Tensor,
    key_heads: int,
    most_rows: int,
    kernels: CpuKernels | None,
) -> Tensor:
    """Takes each sequence's state through its rows, and returns the output of every row.

    `inputs` is float32, with each row's queries, keys, values, decays and rates side by side.

    `runs` is int32 `[seqs, 4]`. For each sequence it holds the first row, the number of rows, how
    many of those the stored state keeps, and the state slot. No run is longer than `most_rows`.

    `states` is `[state slots, value_heads, key_dim, value_dim]`, and is updated in place.

    The result is `[rows, value_heads * value_dim]`, and is undefined for rows outside every run.
    """
    _, value_heads, key_dim, value_dim = states.shape
    out_shape = (inputs.shape[0], value_heads * value_dim)

    if cuda.runs_triton(inputs.device):
        from .cuda.delta_rule import scan

        out = inputs.new_empty(out_shape)
        scan(inputs, runs, states, out, key_heads)
        return out

    if kernels is not None and inputs.is_cpu:
        out = inputs.new_empty(out_shape)
        kernels.module.delta_rule(
            pool=kernels.pool,
            inputs=address(inputs, torch.float32),
            states=address(states, torch.float32),
            out=address(out, torch.float32),
            runs=address(runs, torch.int32),
            num_seqs=runs.shape[0],
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
        )
        return out

    return reference_delta_rule.delta_rule(inputs, runs, states, key_heads, most_rows)
