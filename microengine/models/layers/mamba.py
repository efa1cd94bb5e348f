"""Mamba-2, which runs on the recurrence of DeltaNet."""

from typing import NamedTuple

import torch

from microengine_kernels.interface import Activation
from microengine_kernels.settings import DeltaNet

from ...weights.elementary import exp
from ...weights.loader import Loader, NormStyle
from ...weights.shard import Channels
from ..cache import SequenceState
from .layer import ForwardContext

WHY_UNSPLIT = "its Mamba-2 layers have a norm that spans several of them"


class MambaConfig(NamedTuple):
    hidden_size: int
    groups: Channels  # of B and of C, each as wide as the state
    heads: Channels
    num_taps: int  # of the convolution
    convolution_bias: bool
    bias: bool  # of both projections
    norms: NormStyle
    inner_norms: NormStyle
    name: str
    norm_name: str


class Mamba:
    """An RMS norm and a projection, the recurrence, a norm of each group, and a projection."""

    def __init__(self, load: Loader, prefix: str, config: MambaConfig) -> None:
        name = f"{prefix}.{config.name}"
        groups, heads = config.groups, config.heads
        self.norm = load.norm(f"{prefix}.{config.norm_name}", config.hidden_size, config.norms)

        heights = [heads.total, heads.total, groups.total, groups.total, heads.num_groups]
        z, x, b, c, dt = torch.arange(sum(heights)).split(heights)
        rows = torch.cat([c, b, x, z, dt, dt])  # the order that `DeltaNet` describes
        shape = (sum(heights), config.hidden_size)
        self.input = load.matrix(load.projection(f"{name}.in_proj", shape, rows, bias=config.bias))
        self.output = load.row_parallel(
            f"{name}.out_proj", heads, config.hidden_size, bias=config.bias
        )
        self.inner_norm = load.norm(f"{name}.norm", heads.total, config.inner_norms)

        mixed = torch.cat([c, b, x]) - len(z)
        convolution = load.floats(f"{name}.conv1d.weight", len(mixed), 1, config.num_taps)
        bias = None
        if config.convolution_bias:
            bias = load.to_device(load.floats(f"{name}.conv1d.bias", len(mixed))[mixed])
        self.recurrence = DeltaNet(
            key_heads=groups.num_groups,
            value_heads=heads.num_groups,
            key_dim=groups.group_size,
            value_dim=heads.group_size,
            convolution=load.to_device(convolution[mixed, 0].T),
            convolution_bias=bias,
            decay_rates=load.to_device(exp(load.floats(f"{name}.A_log", heads.num_groups))),
            decay_biases=load.to_device(load.floats(f"{name}.dt_bias", heads.num_groups)),
            skips=load.to_device(load.floats(f"{name}.D", heads.num_groups)),
            norm=None,
        )
        self.state = SequenceState((self.recurrence.state_size,), torch.float32)
        self.cache_specs = [self.state]

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        inputs = ops.linear(hidden, self.input, norm=self.norm)
        recalled = ops.delta_net(inputs, self.recurrence, context.caches[self.state])
        hidden = context.rows_needed_after(self, hidden)
        recalled = context.rows_needed_after(self, recalled)
        recalled = ops.norm(recalled, self.inner_norm, groups=self.recurrence.key_heads)
        return context.add_projection(hidden, recalled, self.output)
