"""Grouped-query attention over a paged KV cache."""

from typing import NamedTuple

import torch

from microengine_kernels.interface import Activation, Matrix
from microengine_kernels.settings import HeadNorms, QueryScaling, Scoring

from ...weights.loader import Loader, NormStyle
from ...weights.shard import Channels
from ..cache import CacheSpec, PagedKV
from .layer import ForwardContext
from .rope import Rope


class AttentionNames(NamedTuple):
    """What a checkpoint calls a block's norms, its attention, and the parts of that."""

    norm: str = "input_layernorm"
    post_norm: str = "post_attention_layernorm"
    module: str = "self_attn"
    output: str = "o_proj"
    query_norm: str = "q_norm"
    key_norm: str = "k_norm"


class AttentionConfig(NamedTuple):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norms: NormStyle
    rope: Rope
    window: int | None = None  # how many of the latest tokens a query sees, if not all
    scale: float | None = None  # of scores, if it is not one over the root of `head_dim`
    softcap: float | None = None
    sinks: bool = False  # whether each head has a learned score that takes weight from the keys
    query_scaling: QueryScaling = QueryScaling()
    fused_qkv: bool = False  # whether one projection holds the queries, keys and values
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # whether each head's queries and keys have an RMS norm
    norm_across_heads: bool = False  # whether each of those two norms spans all heads instead
    value_norm: bool = False  # whether its values then have one too
    keys_as_values: bool = False  # whether the values come from the keys' projection
    output_gate: bool = False  # whether each head's queries are followed by gates for its output
    head_gate: bool = False  # whether a projection of its own gives each head one gate instead
    pre_norm: bool = True  # whether the input has a norm
    post_norm: bool = False  # whether the result has a norm before it joins the residual stream
    names: AttentionNames = AttentionNames()

    @property
    def queries(self) -> Channels:
        return Channels(self.num_heads, self.head_dim)

    @property
    def keys(self) -> Channels:
        return Channels(self.num_kv_heads, self.head_dim)


class Attention:
    """An RMS norm, then attention with rotary positions, then the output projection."""

    def __init__(self, load: Loader, prefix: str, config: AttentionConfig) -> None:
        width = config.hidden_size
        names = config.names
        name = f"{prefix}.{names.module}"

        self.norm = None
        if config.pre_norm:
            self.norm = load.norm(f"{prefix}.{names.norm}", width, config.norms)
        self.gates: Matrix = None
        self._load_inputs(load, name, config)
        self.output = load.row_parallel(
            f"{name}.{names.output}", config.queries, width, bias=config.output_bias
        )
        self.post_norm = None
        if config.post_norm:
            self.post_norm = load.norm(f"{prefix}.{names.post_norm}", width, config.norms)

        sinks = None
        if config.sinks:
            own_heads = load.shard.part(Channels(config.num_heads))
            sinks = load.to_device(load.floats(f"{name}.sinks", config.num_heads)[own_heads])
        self.scoring = Scoring(
            config.window, config.scale, config.softcap, sinks, config.query_scaling
        )
        self.rope = config.rope.to(load.backend.device)
        self.cache_specs = self._declare_caches(load, config)

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        attended = self._attend(context, hidden)
        hidden = context.rows_needed_after(self, hidden)
        attended = context.rows_needed_after(self, attended)
        if self.gates is not None:
            attended = ops.sigmoid_gate(attended, ops.linear(hidden, self.gates, norm=self.norm))
        return context.add_projection(hidden, attended, self.output, self.post_norm)

    def _load_inputs(self, load: Loader, name: str, config: AttentionConfig) -> None:
        self.qkv, self.gates = _load_projections(load, name, config)
        self.head_norms = _load_head_norms(load, name, config) if config.qk_norm else None

    def _declare_caches(self, load: Loader, config: AttentionConfig) -> list[CacheSpec]:
        kv = PagedKV(
            backend=load.backend,
            kv_heads=len(load.shard.groups(config.keys)),
            head_dim=config.head_dim,
            dtype=load.precision.cache_dtype(load.backend),
            window=config.window,
        )
        return [kv]

    def _attend(self, context: ForwardContext, hidden: Activation) -> Activation:
        cache = context.caches[self.cache_specs[0]]
        context.latest_kv[self.scoring.window] = cache
        rotation = context.rotation(self.rope)
        qkv = context.ops.linear(hidden, self.qkv, norm=self.norm)
        return context.ops.attention(
            qkv, rotation, cache, norms=self.head_norms, scoring=self.scoring
        )


class SharedAttention(Attention):
    """Attends to the keys and values of the latest layer that has its own, and the same window.

    It caches nothing, so it and all later layers skip the tokens whose logits are not wanted.
    """

    def _load_inputs(self, load: Loader, name: str, config: AttentionConfig) -> None:
        shape = (config.queries.total, config.hidden_size)
        query = load.projection(
            f"{name}.q_proj", shape, load.shard.part(config.queries), bias=config.qkv_bias
        )
        self.query = load.matrix(query, precision=load.precision.with_fine_inputs())
        self.query_norm = load.norm(f"{name}.q_norm", config.head_dim, config.norms)

    def _declare_caches(self, load: Loader, config: AttentionConfig) -> list[CacheSpec]:
        return []

    def _attend(self, context: ForwardContext, hidden: Activation) -> Activation:
        rotation = context.current_rows(context.rotation(self.rope))
        queries = context.ops.linear(hidden, self.query, norm=self.norm)
        cache = context.latest_kv[self.scoring.window]
        return context.ops.shared_attention(queries, rotation, cache, self.query_norm, self.scoring)


def _load_head_norms(load: Loader, name: str, config: AttentionConfig) -> HeadNorms:
    query_width = key_width = config.head_dim
    if config.norm_across_heads:
        assert load.shard.size == 1  # the family's `why_unsplit` has refused more
        query_width *= config.num_heads
        key_width *= config.num_kv_heads
    return HeadNorms(
        query=load.norm(f"{name}.{config.names.query_norm}", query_width, config.norms),
        key=load.norm(f"{name}.{config.names.key_norm}", key_width, config.norms),
        values=config.value_norm,
        across_heads=config.norm_across_heads,
    )


def _load_projections(
    load: Loader, name: str, config: AttentionConfig
) -> tuple[Matrix, Matrix | None]:
    """Returns the matrix of the queries, keys and values, and that of any output gates."""
    queries, keys = config.queries, config.keys
    # The softmax would magnify the errors of inputs that were rounded to bytes.
    precision = load.precision.with_fine_inputs()
    if config.fused_qkv:
        qkv = load.fused_projection(f"{name}.qkv_proj", [queries, keys, keys], config.hidden_size)
        return load.matrix(qkv, precision=precision), None

    bias = config.qkv_bias
    own_queries = load.shard.part(queries)
    gates = None
    if config.output_gate:
        shape = (2 * queries.total, config.hidden_size)
        rows = torch.arange(shape[0]).view(config.num_heads, 2, config.head_dim)
        query_rows, gate_rows = rows.transpose(0, 1).flatten(1)[:, own_queries]
        query = load.projection(f"{name}.q_proj", shape, query_rows, bias=bias)
        gates = load.matrix(load.projection(f"{name}.q_proj", shape, gate_rows, bias=bias))
    else:
        shape = (queries.total, config.hidden_size)
        query = load.projection(f"{name}.q_proj", shape, own_queries, bias=bias)
    if config.head_gate:
        gates = load.column_parallel(
            name, {"g_proj": Channels(config.num_heads)}, config.hidden_size
        )

    shape = (keys.total, config.hidden_size)
    key = load.projection(f"{name}.k_proj", shape, load.shard.part(keys), bias=bias)
    value = key
    if not config.keys_as_values:
        value = load.projection(f"{name}.v_proj", shape, load.shard.part(keys), bias=bias)
    return load.matrix(query, key, value, precision=precision), gates
