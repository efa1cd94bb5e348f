"""The gated feed-forward layer (SwiGLU)."""

from typing import NamedTuple

from microengine_kernels.interface import Activation

from ...weights.loader import Loader
from ...weights.shard import Channels
from .layer import ForwardContext


class MLPConfig(NamedTuple):
    hidden_size: int
    intermediate_size: int
    norm_eps: float
    bias: bool


class GatedMLP:
    """An RMS norm, then `down(silu(gate(x)) * up(x))`."""

    cache_specs = ()

    def __init__(self, load: Loader, prefix: str, config: MLPConfig) -> None:
        width = config.hidden_size
        inner = Channels(config.intermediate_size)
        self.norm = load.norm(f"{prefix}.post_attention_layernorm", width, config.norm_eps)
        self.gate_up = load.column_parallel(
            f"{prefix}.mlp",
            {"gate_proj": inner, "up_proj": inner},
            width,
            bias=config.bias,
            gated=True,
        )
        self.down = load.row_parallel(f"{prefix}.mlp.down_proj", inner, width, bias=config.bias)

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        gated = context.ops.linear(hidden, self.gate_up, norm=self.norm)
        return context.add_projection(hidden, gated, self.down)
