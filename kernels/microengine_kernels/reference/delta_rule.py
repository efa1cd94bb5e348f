"""The gated delta rule in torch. microengine_kernels/delta_rule.py describes the inputs."""

import torch
from torch import Tensor


def delta_rule(
    inputs: Tensor, runs: Tensor, states: Tensor, key_heads: int, most_rows: int
) -> Tensor:
    """Takes all sequences through their rows together, one row of each at a time."""
    _, value_heads, key_dim, value_dim = states.shape
    first_rows, row_counts, kept_counts, state_slots = runs.long().unbind(1)
    key_width = key_heads * key_dim
    value_width = value_heads * value_dim
    part_widths = [key_width, key_width, value_width, value_heads, value_heads]

    # A sequence that has run out of rows goes on, and writes to a spare row at the end.
    spare_row = inputs.shape[0]
    out = inputs.new_empty(spare_row + 1, value_width)

    state = states[state_slots]
    kept_state = state
    for offset in range(most_rows):
        rows = (first_rows + offset).clamp(max=spare_row - 1)
        query, key, value, decay, rate = inputs[rows].split(part_widths, 1)
        query = _for_each_value_head(query, key_heads, key_dim, value_heads)
        key = _for_each_value_head(key, key_heads, key_dim, value_heads)
        value = value.reshape(-1, value_heads, value_dim)

        # The state moves what it recalls for this key towards the key's value.
        state = state * decay[..., None, None]
        recalled = (state * key).sum(2)
        change = (value - recalled) * rate[..., None]
        state = state + key * change[:, :, None]

        out_rows = torch.where(offset < row_counts, rows, spare_row)
        out[out_rows] = (state * query).sum(2).flatten(1)
        is_kept = offset < kept_counts
        kept_state = torch.where(is_kept[:, None, None, None], state, kept_state)

    states[state_slots] = kept_state
    return out[:spare_row]


def _for_each_value_head(x: Tensor, key_heads: int, key_dim: int, value_heads: int) -> Tensor:
    """Repeats queries or keys for the value heads that share them, as `[seqs, heads, dim, 1]`."""
    return x.reshape(-1, key_heads, key_dim, 1).repeat_interleave(value_heads // key_heads, 1)
