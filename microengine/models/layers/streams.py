"""Qwen4's residual streams (hyper-connections), which lie side by side in each row.

A layer reads a gated mean of the streams. Its result is added to each, by a gate of its own.
"""

from typing import NamedTuple

from microengine_kernels.interface import Activation, Ops
from microengine_kernels.settings import Norm

from ...weights.loader import Loader, NormStyle
from .layer import ForwardContext, LayerFactory

WHY_UNSPLIT = "its residual streams and its indexer are not divided in that way"


class StreamsConfig(NamedTuple):
    num_streams: int
    width: int  # of one
    rank: int  # of the projection that gives the mean's gates
    norms: NormStyle


class SplitStreams:
    """Starts each stream as a copy of the embedding."""

    cache_specs = ()

    def __init__(self, load: Loader, config: StreamsConfig) -> None:
        self.count = config.num_streams

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        return context.ops.to_streams(hidden, self.count)


class MixStreams:
    """Returns the gated mean of the streams. As a model's last layer, it is the final norm."""

    cache_specs = ()

    def __init__(self, load: Loader, name: str, config: StreamsConfig) -> None:
        self.count = config.num_streams
        total = config.num_streams * config.width
        # All that reads the normalised streams is divided by their number, so the norm does it.
        weight = load.floats(f"{name}.hc_norm.weight", total) + config.norms.offset
        self.norm = Norm(load.to_device(weight / config.num_streams), config.norms.eps)
        self.down = load.matrix(
            load.projection(f"{name}.input_mix_weight_down", (config.rank, total))
        )
        self.up = load.matrix(load.projection(f"{name}.input_mix_weight_up", (total, config.rank)))

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        return self.mean(context.ops, context.ops.norm(hidden, self.norm, groups=self.count))

    def mean(self, ops: Ops, normalized: Activation) -> Activation:
        inner = ops.linear(normalized, self.down)
        gates = ops.linear(ops.sigmoid_gate(inner, inner), self.up)
        return ops.mix_streams(normalized, gates, self.count)


class OnStreams:
    """Runs a layer that has no norm of its own on the mean, and adds its result to each stream."""

    def __init__(self, load: Loader, name: str, config: StreamsConfig, inner: LayerFactory) -> None:
        self.mixer = MixStreams(load, name, config)
        shape = (config.num_streams, config.num_streams * config.width)
        self.gates = load.matrix(
            load.projection(f"{name}.block_inject_weight", shape),
            precision=load.precision.unquantized(),
        )
        self.inner = inner(load)
        self.cache_specs = self.inner.cache_specs

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        count = self.mixer.count
        normalized = ops.norm(hidden, self.mixer.norm, groups=count)
        gates = ops.linear(normalized, self.gates)
        result = self.inner.forward(context.without_residual(), self.mixer.mean(ops, normalized))
        return context.rows_needed_after(self, ops.to_streams(result, count, gates, add_to=hidden))
