"""DeepSeek's latent attention, which caches one short vector a token for all heads.

The checkpoint expands a latent into each head's key and value. Here the key's matrix is applied to
the query instead, and the value's to the attention's output, so no key or value is ever made.
Prompts take the same path as replies, which keeps their bits equal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels.interface import Activation

from ...weights.loader import Loader, NormStyle
from ...weights.shard import Channels
from ..cache import PagedRows
from .layer import ForwardContext
from .rope import Rope

_INNER_NORMS = NormStyle(eps=1e-6)  # transformers gives them this, whatever the config says


class LatentConfig(NamedTuple):
    hidden_size: int
    num_heads: int
    query_rank: int | None  # of the queries' projection, if it is in two steps
    latent_rank: int
    still_dim: int  # the channels of a query or key that do not turn with position
    rope_dim: int
    value_dim: int
    norms: NormStyle
    rope: Rope
    rope_interleaved: bool  # whether the stored pairs that turn are neighbours
    scale: float
    bias: bool


class LatentAttention:
    """An RMS norm, then attention over the cached latents, then the output projection."""

    def __init__(self, load: Loader, prefix: str, config: LatentConfig) -> None:
        name = f"{prefix}.self_attn"
        width = config.hidden_size
        rank = config.latent_rank
        self.norm = load.norm(f"{prefix}.input_layernorm", width, config.norms)

        queries = Channels(config.num_heads, config.still_dim + config.rope_dim)
        self.query_down = None
        if config.query_rank:
            shape = (config.query_rank, width)
            down = load.projection(f"{name}.q_a_proj", shape, bias=config.bias)
            self.query_down = load.matrix(down)
            self.query_norm = load.norm(f"{name}.q_a_layernorm", config.query_rank, _INNER_NORMS)
            self.query = load.column_parallel(name, {"q_b_proj": queries}, config.query_rank)
        else:
            self.query_norm = self.norm
            self.query = load.column_parallel(name, {"q_proj": queries}, width)

        rope_order = _rope_order(config)
        rows = torch.cat([torch.arange(rank), rank + rope_order])
        shape = (len(rows), width)
        latent = load.projection(f"{name}.kv_a_proj_with_mqa", shape, rows, bias=config.bias)
        self.latent = load.matrix(latent)
        self.latent_norm = load.norm(f"{name}.kv_a_layernorm", rank, _INNER_NORMS)

        heads = Channels(config.num_heads, config.still_dim + config.value_dim)
        expansion = load.floats(f"{name}.kv_b_proj.weight", heads.total, rank)
        by_head = expansion[load.shard.part(heads)].view(-1, heads.group_size, rank)
        to_keys, to_values = by_head.split([config.still_dim, config.value_dim], dim=1)
        passed_on = torch.eye(config.rope_dim, dtype=torch.float32)[rope_order]
        self.absorb = load.derived_stack(torch.block_diag(each.T, passed_on) for each in to_keys)
        self.expand = load.derived_stack(to_values)

        values = Channels(config.num_heads, config.value_dim)
        self.output = load.row_parallel(f"{name}.o_proj", values, width, bias=config.bias)
        self.rope = config.rope.to(load.backend.device)
        self.scale = config.scale
        self.latents = PagedRows(len(rows), load.precision.latent_dtype())
        self.cache_specs = [self.latents]

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        latents = ops.linear(hidden, self.latent, norm=self.norm)
        source = hidden
        if self.query_down is not None:
            source = ops.linear(hidden, self.query_down, norm=self.norm)
        queries = ops.linear(source, self.query, norm=self.query_norm)

        attended = ops.latent_attention(
            ops.linear_by_head(queries, self.absorb),
            latents,
            context.rotation(self.rope),
            context.caches[self.latents],
            self.latent_norm,
            self.scale,
        )
        hidden = context.rows_needed_after(self, hidden)
        attended = context.rows_needed_after(self, attended)
        values = ops.linear_by_head(attended, self.expand)
        return context.add_projection(hidden, values, self.output)


def _rope_order(config: LatentConfig) -> Tensor:
    """Returns the turning channels in the ops' order, in which the two halves are the pairs."""
    order = torch.arange(config.rope_dim)
    return order.view(-1, 2).T.flatten() if config.rope_interleaved else order
