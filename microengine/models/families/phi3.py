"""Phi-3 and Phi-4, which are Llama with fused projections."""

from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, Metadata
from ...weights.gguf.rope import original_context, read_factors
from ...weights.gguf.source import LONGROPE_FACTORS
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.mlp import MLPNames
from .common import head_dim_of, mlp_of
from .llama_like import llama_like
from .positions import rope_of


def describe(config: Any) -> DecoderSpec:
    mlp = mlp_of(config, NormStyle(config.rms_norm_eps))
    return llama_like(
        config,
        windows=[config.sliding_window] * config.num_hidden_layers,
        rope=rope_of(config, head_dim_of(config), partial=True),
        mlp=mlp._replace(names=MLPNames(gate_up="gate_up_proj")),
        fused_qkv=True,
    )


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Phi-4 is stored as Phi-3. llama.cpp does not apply the sliding window that a file names."""
    rope = config["rope_parameters"]
    original = original_context(file)
    own = {"model_type": "phi3", "original_max_position_embeddings": original}
    attention_factor = file.real(".rope.scaling.attn_factor", 1.0)
    if tensors.keys().isdisjoint(LONGROPE_FACTORS.values()):
        if attention_factor != 1:
            raise file.fault(".rope.scaling.attn_factor", "is supported only with longrope")
        return own

    if rope["rope_type"] != "default":
        raise file.fault(".rope.scaling.factor", "cannot go with longrope's factors")
    num_pairs = file.integer(".rope.dimension_count", MOST_COUNT, config["head_dim"]) // 2
    longrope = {
        "rope_type": "longrope",
        "original_max_position_embeddings": original,
        "factor": config["max_position_embeddings"] / original,
        "attention_factor": attention_factor,
    }
    for field, name in LONGROPE_FACTORS.items():
        longrope[field] = read_factors(file, tensors, name, num_pairs)
    return own | {"rope_parameters": rope | longrope}
