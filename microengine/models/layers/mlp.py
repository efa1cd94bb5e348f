"""The feed-forward layer, such as SwiGLU."""

from typing import NamedTuple

from microengine_kernels.interface import Activation, Matrix, Ops
from microengine_kernels.settings import SILU, Gate, Norm

from ...weights.loader import Loader, NormStyle
from ...weights.shard import Channels
from .layer import ForwardContext


class MLPNames(NamedTuple):
    """What a checkpoint calls an MLP within its block, and the MLP's projections."""

    module: str = "mlp"
    gate_up: str | None = None  # of the one that holds the gate and then the up, if they are fused
    down: str = "down_proj"
    gate: str | None = "gate_proj"  # with none, each product of the up projection is its own gate
    up: str = "up_proj"


class MLPConfig(NamedTuple):
    hidden_size: int
    intermediate_size: int
    norms: NormStyle
    bias: bool = False
    gate: Gate = SILU
    names: MLPNames = MLPNames()
    norm_name: str | None = "post_attention_layernorm"  # of the input's norm, if it has one
    post_norm_name: str | None = None  # of the result's norm, if it has one


class MLPWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix
    is_gated: bool

    @classmethod
    def load(
        cls,
        load: Loader,
        prefix: str,
        names: MLPNames,
        width: int,
        inner_size: int,
        bias: bool = False,
    ) -> "MLPWeights":
        name = f"{prefix}.{names.module}"
        inner = Channels(inner_size)
        # A GGUF file may keep apart the halves that transformers fuses.
        if names.gate_up and f"{name}.gate_proj.weight" not in load:
            fused = load.fused_projection(f"{name}.{names.gate_up}", [inner, inner], width)
            gate_up = load.matrix(fused, gated=True)
        else:
            halves = dict.fromkeys(filter(None, [names.gate, names.up]), inner)
            gate_up = load.column_parallel(name, halves, width, bias=bias, gated=bool(names.gate))
        down = load.row_parallel(f"{name}.{names.down}", inner, width, bias=bias)
        return cls(gate_up, down, is_gated=bool(names.gate))

    def inner(self, ops: Ops, x: Activation, norm: Norm | None, gate: Gate) -> Activation:
        """Returns the input of the down projection."""
        products = ops.linear(x, self.gate_up, norm=norm, gate=gate)
        return products if self.is_gated else ops.gated(products, products, gate)


class GatedMLP:
    """An RMS norm, then `down(activation(gate(x)) * up(x))`."""

    cache_specs = ()

    def __init__(self, load: Loader, prefix: str, config: MLPConfig) -> None:
        width = config.hidden_size
        self.norm = None
        if config.norm_name:
            self.norm = load.norm(f"{prefix}.{config.norm_name}", width, config.norms)
        self.weights = MLPWeights.load(
            load, prefix, config.names, width, config.intermediate_size, config.bias
        )
        self.gate = config.gate
        self.post_norm = None
        if config.post_norm_name:
            self.post_norm = load.norm(f"{prefix}.{config.post_norm_name}", width, config.norms)

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        return self.add_to(hidden, context, hidden)

    def add_to(
        self, total: Activation | None, context: ForwardContext, hidden: Activation
    ) -> Activation:
        """Returns `total` plus this layer's result for `hidden`."""
        gated = self.weights.inner(context.ops, hidden, self.norm, self.gate)
        return context.add_projection(total, gated, self.weights.down, self.post_norm)
