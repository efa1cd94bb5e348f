"""Grouped-query attention over a paged KV cache."""

from typing import NamedTuple

from microengine_kernels.interface import Activation, Norm

from ...weights.loader import Loader
from ...weights.shard import Channels
from ..cache import PagedKV
from .layer import ForwardContext
from .rope import Rope


class AttentionConfig(NamedTuple):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    window: int | None  # how many of the latest tokens a query sees, if not all
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool  # whether each head's queries and keys have an RMS norm


class Attention:
    """An RMS norm, then attention with rotary positions, then the output projection."""

    def __init__(self, load: Loader, prefix: str, config: AttentionConfig) -> None:
        queries = Channels(config.num_heads, config.head_dim)
        keys = Channels(config.num_kv_heads, config.head_dim)
        name = f"{prefix}.self_attn"

        self.norm = load.norm(f"{prefix}.input_layernorm", config.hidden_size, config.norm_eps)
        self.qkv = load.column_parallel(
            name,
            {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            config.hidden_size,
            bias=config.qkv_bias,
        )
        self.qk_norm: tuple[Norm, Norm] | None = None
        if config.qk_norm:
            self.qk_norm = (
                load.norm(f"{name}.q_norm", config.head_dim, config.norm_eps),
                load.norm(f"{name}.k_norm", config.head_dim, config.norm_eps),
            )
        self.output = load.row_parallel(
            f"{name}.o_proj", queries, config.hidden_size, bias=config.output_bias
        )
        self.rope = config.rope.to(load.backend.device)
        self.window = config.window
        self.kv = PagedKV(
            backend=load.backend,
            kv_heads=len(load.shard.groups(keys)),
            head_dim=config.head_dim,
            dtype=load.precision.cache_dtype(load.backend),
        )
        self.cache_specs = [self.kv]

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        rotation = context.rotation(self.rope)
        qkv = ops.linear(hidden, self.qkv, norm=self.norm)
        attended = ops.attention(
            qkv, rotation, context.caches[self.kv], qk_norm=self.qk_norm, window=self.window
        )
        if self is context.last_cached_layer:
            hidden = ops.select_outputs(hidden)
            attended = ops.select_outputs(attended)
        return context.add_projection(hidden, attended, self.output)
