"""Qwen4: Qwen3.5's blocks on several residual streams, with an indexer and n-gram embeddings."""

import functools
from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, MOST_POSITIONS, MOST_WIDTH, Metadata
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.delta_net import GatedDeltaNet
from ..layers.indexed_attention import IndexedAttention, IndexerConfig
from ..layers.layer import LayerFactory
from ..layers.ngram_embedding import NgramConfig, NgramEmbedding
from ..layers.streams import WHY_UNSPLIT, MixStreams, OnStreams, SplitStreams, StreamsConfig
from .common import MAX_HEAD_DIM, attention_of, block_prefix, decoder_of, head_dim_of
from .positions import rope_of
from .qwen3_moe import sparse_blocks
from .qwen_hybrid import delta_net_of, feed_forward_of, moe_from_gguf
from .support import require_attention, require_positive


def describe(config: Any) -> DecoderSpec:
    require_positive(config, "hc_count", "hc_lowrank")
    require_attention(config, "indexed_attention")
    norms = NormStyle(config.rms_norm_eps, offset=1.0)
    streams = StreamsConfig(config.hc_count, config.hidden_size, config.hc_lowrank, norms)
    # In text, M-RoPE's axes are all the position.
    rope = rope_of(config, head_dim_of(config), partial=True)
    attention = attention_of(config, norms, rope)._replace(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        output_gate=True,
        pre_norm=False,
    )
    delta_net = delta_net_of(config, norms, by_key_head=False)._replace(
        sigmoid_gates=config.output_gate_type == "sigmoid", pre_norm=False
    )
    mixtures = sparse_blocks(config, norms)

    layers: list[LayerFactory] = [functools.partial(SplitStreams, config=streams)]
    for index, kind in enumerate(config.layer_types):
        prefix = block_prefix(index)
        if index + 1 in getattr(config, "ple_layer_ids", ()):
            layers.append(
                functools.partial(NgramEmbedding, prefix=prefix, config=_ngrams(config, streams))
            )
        first: LayerFactory = functools.partial(GatedDeltaNet, prefix=prefix, config=delta_net)
        if kind == "indexed_attention":
            first = functools.partial(
                IndexedAttention, prefix=prefix, config=attention, indexer=_indexer(config)
            )
        second = feed_forward_of(config, norms, prefix, mixtures.get(index), norm_name=None)
        for half, inner in {"attn": first, "mlp": second}.items():
            name = f"{prefix}.{half}_hyper_connection"
            layers.append(functools.partial(OnStreams, name=name, config=streams, inner=inner))
    layers.append(
        functools.partial(MixStreams, name="model.hyper_connection_mixer", config=streams)
    )
    return decoder_of(config, norms, layers)._replace(
        final_norm=False, why_unsplit=WHY_UNSPLIT, mapped_weights=_table_weights(config)
    )


def _indexer(config: Any) -> IndexerConfig:
    if config.indexer_budget is None:
        raise ValueError("indexer_budget is missing")
    if config.indexer_head_dim > MAX_HEAD_DIM:
        raise ValueError(f"indexer_head_dim must be at most {MAX_HEAD_DIM}")
    return IndexerConfig(
        num_heads=config.indexer_n_heads,
        head_dim=config.indexer_head_dim,
        group_size=config.indexer_compress_ratio,
        top_groups=config.indexer_budget // config.indexer_compress_ratio,
    )


def _ngrams(config: Any, streams: StreamsConfig) -> NgramConfig:
    require_positive(config, "heads_per_ngram", "ple_conv_kernel_size")
    eos = config.eos_token_id
    return NgramConfig(
        streams=streams,
        longest=config.ngram_size,
        heads_per_length=config.heads_per_ngram,
        width=config.ple_embed_dim,
        num_taps=config.ple_conv_kernel_size,
        eos_token_id=eos[0] if isinstance(eos, list) else eos,
    )


def _table_weights(config: Any) -> int:
    if not getattr(config, "ple_layer_ids", None):
        return 0
    return int(len(config.ple_layer_ids) * config.ngram_vocab_size_base * config.ple_embed_dim)


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    ratios = file.for_each_block(
        ".attention.compress_ratios", config["num_hidden_layers"], MOST_COUNT
    )
    own = moe_from_gguf(file, tensors, config) | {
        "output_gate_type": "sigmoid",
        "hc_count": file.integer(".hyper_connection.count", MOST_COUNT),
        "hc_lowrank": file.integer(".hyper_connection.low_rank", MOST_WIDTH),
        "indexer_n_heads": file.integer(".attention.indexer.head_count", MOST_COUNT),
        "indexer_kv_heads": 1,
        "indexer_head_dim": file.integer(".attention.indexer.key_length", MOST_COUNT),
        "indexer_budget": file.integer(".attention.indexer.top_k", MOST_POSITIONS),
        "indexer_compress_ratio": max(ratios),
    }
    if ".ple.layers" not in file:
        return own
    if len(file.numbers(".ple.layers")) != 1:
        raise file.fault(".ple.layers", "must name one block, since a file has one table")
    sizes = file.numbers(".ple.head_vocab_sizes").tolist()
    return own | {
        "ple_layer_ids": [file.integer(".ple.layers", MOST_COUNT, least=0) + 1],
        "ple_embed_dim": len(sizes) * file.integer(".embedding_length_per_layer_input", MOST_WIDTH),
        "ple_conv_kernel_size": file.integer(".ple.conv_kernel", MOST_COUNT),
        "ngram_size": file.integer(".ple.ngram_size", MOST_COUNT),
        "heads_per_ngram": file.integer(".ple.heads_per_ngram", MOST_COUNT),
        "ngram_vocab_size_base": int(min(sizes, default=1)),
        "eos_token_id": file.integer(".ple.eos_token_id", config["vocab_size"] - 1, least=0),
        # A checkpoint has tensors of these names.
        "layer_multipliers": file.numbers(".ple.layer_multipliers").tolist(),
        "ngram_heads_offsets": file.numbers(".ple.head_offsets").tolist(),
        "ngram_heads_vocab_sizes": sizes,
    }
