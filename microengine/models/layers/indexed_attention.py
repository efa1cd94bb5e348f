"""Qwen4's sparse attention, in which a small indexer chooses the keys that each query sees."""

from typing import NamedTuple

from microengine_kernels.interface import Activation
from microengine_kernels.settings import Indexer

from ...weights.loader import Loader
from ..cache import CacheSpec, PagedRows
from .attention import Attention, AttentionConfig
from .layer import ForwardContext


class IndexerConfig(NamedTuple):
    num_heads: int
    head_dim: int
    group_size: int
    top_groups: int


class IndexedAttention(Attention):
    """Its keys and values are cached token by token, since the chosen ones lie far apart."""

    def __init__(
        self, load: Loader, prefix: str, config: AttentionConfig, indexer: IndexerConfig
    ) -> None:
        self._index_dim = dim = indexer.head_dim
        super().__init__(load, prefix, config)

        name = f"{prefix}.self_attn.indexer"
        heights = {"index_qk_proj": (indexer.num_heads + 1) * dim}
        if f"{name}.q_proj.weight" in load:  # as a GGUF file has it
            heights = {"q_proj": indexer.num_heads * dim, "k_proj": dim}
        parts = [
            load.projection(f"{name}.{part}", (height, config.hidden_size))
            for part, height in heights.items()
        ]
        # Rounding would change which keys are chosen.
        self.index = load.matrix(*parts, precision=load.precision.unquantized().with_fine_inputs())
        self.indexer = Indexer(
            group_size=indexer.group_size,
            top_groups=indexer.top_groups,
            query_norm=load.norm(f"{name}.q_layernorm", dim, config.norms),
            key_norm=load.norm(f"{name}.k_layernorm", dim, config.norms),
            frequencies=self.rope.frequencies,
            scale=self.rope.scale,
        )

    def _declare_caches(self, load: Loader, config: AttentionConfig) -> list[CacheSpec]:
        dtype = load.precision.latent_dtype()
        return [PagedRows(2 * config.keys.total, dtype), PagedRows(self._index_dim, dtype)]

    def _attend(self, context: ForwardContext, hidden: Activation) -> Activation:
        assert self.head_norms
        ops = context.ops
        cache, index_cache = (context.caches[spec] for spec in self.cache_specs)
        qkv = ops.linear(hidden, self.qkv, norm=self.norm)
        index = ops.linear(hidden, self.index, norm=self.norm)
        rotation = context.rotation(self.rope)
        return ops.indexed_attention(
            qkv, index, rotation, cache, index_cache, self.head_norms, self.indexer
        )
