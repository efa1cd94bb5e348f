"""Gated DeltaNet: linear attention, which keeps a state for each sequence in place of its keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Activation
from microengine_kernels.settings import DeltaNet

from ...weights.elementary import exp
from ...weights.loader import Fused, Loader, NormStyle
from ...weights.shard import Channels
from ..cache import SequenceState
from .layer import ForwardContext


class DeltaNetConfig(NamedTuple):
    hidden_size: int
    keys: Channels
    values: Channels
    num_taps: int  # of the convolution
    norms: NormStyle
    by_key_head: bool  # Qwen3-Next stores two fused projections, with their rows by key head
    sigmoid_gates: bool = False
    pre_norm: bool = True  # whether the input has a norm


class GatedDeltaNet:
    """An RMS norm and a projection, then the recurrence, then the output projection."""

    def __init__(self, load: Loader, prefix: str, config: DeltaNetConfig) -> None:
        name = f"{prefix}.linear_attn"
        keys = config.keys
        values = config.values
        own_heads = load.shard.part(Channels(values.num_groups))
        mixed_width = 2 * keys.total + values.total
        mixed_rows = _own_rows(load, torch.arange(mixed_width)[None], [keys, keys, values])

        self.norm = None
        if config.pre_norm:
            self.norm = load.norm(f"{prefix}.input_layernorm", config.hidden_size, config.norms)
        if config.by_key_head:
            inputs = _inputs_by_key_head(load, name, config)
        else:
            inputs = _inputs(load, name, config, mixed_rows)
        # The recurrence would magnify the errors of inputs that were rounded to bytes.
        self.input = load.matrix(*inputs, precision=load.precision.with_fine_inputs())
        self.output = load.row_parallel(f"{name}.out_proj", values, config.hidden_size)

        convolution = load.floats(f"{name}.conv1d.weight", mixed_width, 1, config.num_taps)
        log_rates = load.floats(f"{name}.A_log", values.num_groups)
        decay_biases = load.floats(f"{name}.dt_bias", values.num_groups)
        self.recurrence = DeltaNet(
            key_heads=len(load.shard.groups(keys)),
            value_heads=len(load.shard.groups(values)),
            key_dim=keys.group_size,
            value_dim=values.group_size,
            convolution=load.to_device(convolution[mixed_rows, 0].T),
            decay_rates=load.to_device(exp(log_rates[own_heads])),
            decay_biases=load.to_device(decay_biases[own_heads]),
            norm=load.norm(f"{name}.norm", values.group_size, NormStyle(config.norms.eps)),
            sigmoid_gates=config.sigmoid_gates,
        )
        self.state = SequenceState((self.recurrence.state_size,), torch.float32)
        self.cache_specs = [self.state]

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        inputs = ops.linear(hidden, self.input, norm=self.norm)
        recalled = ops.delta_net(inputs, self.recurrence, context.caches[self.state])
        hidden = context.rows_needed_after(self, hidden)
        recalled = context.rows_needed_after(self, recalled)
        return context.add_projection(hidden, recalled, self.output)


def _own_rows(load: Loader, rows: Tensor, parts: list[Channels]) -> Tensor:
    """Returns this rank's rows of each part in turn. Each line of `rows` has some of every part."""
    pieces = rows.split([part.total // len(rows) for part in parts], dim=1)
    own = [
        piece.flatten()[load.shard.part(part)] for piece, part in zip(pieces, parts, strict=True)
    ]
    return torch.cat(own)


def _inputs(load: Loader, name: str, config: DeltaNetConfig, mixed_rows: Tensor) -> list[Fused]:
    """Returns the queries, keys and values, the gates, the rates and the decays."""
    width = config.hidden_size
    mixed_shape = (2 * config.keys.total + config.values.total, width)
    parts = [load.projection(f"{name}.in_proj_qkv", mixed_shape, mixed_rows)]
    heads = Channels(config.values.num_groups)
    for letter, channels in {"z": config.values, "b": heads, "a": heads}.items():
        rows = load.shard.part(channels)
        parts.append(load.projection(f"{name}.in_proj_{letter}", (channels.total, width), rows))
    return parts


def _inputs_by_key_head(load: Loader, name: str, config: DeltaNetConfig) -> list[Fused]:
    """Returns the same from Qwen3-Next's layout."""
    keys = config.keys
    values = config.values
    heads = Channels(values.num_groups)
    fused = []
    for letters, parts in {"qkvz": [keys, keys, values, values], "ba": [heads, heads]}.items():
        height = sum(part.total for part in parts)
        rows = _own_rows(load, torch.arange(height).view(keys.num_groups, -1), parts)
        fused.append(
            load.projection(f"{name}.in_proj_{letters}", (height, config.hidden_size), rows)
        )
    return fused
