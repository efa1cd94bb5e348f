"""The small embedding of a token that each block of Gemma 4 E2B and E4B takes."""

from typing import NamedTuple

from microengine_kernels.interface import Activation
from microengine_kernels.settings import Gate, Norm

from ...weights.loader import Loader, NormStyle
from .layer import ForwardContext


class PerLayerConfig(NamedTuple):
    vocab_size: int
    hidden_size: int
    num_blocks: int
    width: int  # of one block's input
    norms: NormStyle
    gate: Gate


class PerLayerInputs:
    """Makes all blocks' inputs: `(embedding + norm(projection(hidden))) / sqrt(2)`."""

    cache_specs = ()

    def __init__(self, load: Loader, config: PerLayerConfig) -> None:
        total = config.num_blocks * config.width
        self.num_blocks = config.num_blocks
        self.table = load.vocabulary_parallel(
            "model.embed_tokens_per_layer", config.vocab_size, total
        )
        self.scale = load.precision.rounded(config.width**0.5) * 0.5**0.5
        self.projection = load.matrix(
            load.projection("model.per_layer_model_projection", (total, config.hidden_size))
        )
        # The projection is divided by the root of the hidden size, which only its norm's eps sees.
        weight = load.floats("model.per_layer_projection_norm.weight", config.width) * 0.5**0.5
        self.norm = Norm(
            load.to_device(weight.repeat(config.num_blocks)), config.norms.eps * config.hidden_size
        )

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        embeddings = ops.scale(context.end_sum(None, ops.embed(self.table)), self.scale)
        projected = ops.linear(hidden, self.projection)
        context.per_layer_inputs = ops.norm(
            projected, self.norm, add_to=embeddings, groups=self.num_blocks
        )
        return hidden


class PerLayerGate:
    """Gates one block's input by the residual stream, and adds its projection to that."""

    cache_specs = ()

    def __init__(self, load: Loader, prefix: str, config: PerLayerConfig, block: int) -> None:
        shape = (config.width, config.hidden_size)
        self.first_column = block * config.width
        self.width = config.width
        self.gate = config.gate
        self.gates = load.matrix(load.projection(f"{prefix}.per_layer_input_gate", shape))
        self.output = load.matrix(load.projection(f"{prefix}.per_layer_projection", shape[::-1]))
        self.post_norm = load.norm(
            f"{prefix}.post_per_layer_input_norm", config.hidden_size, config.norms
        )

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        own = context.current_rows(
            ops.columns(context.per_layer_inputs, self.first_column, self.width)
        )
        gated = ops.gated(ops.linear(hidden, self.gates), own, self.gate)
        return ops.norm(ops.linear(gated, self.output), self.post_norm, add_to=hidden)
