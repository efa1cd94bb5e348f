"""Llama, and the models that use its config, such as SmolLM2."""

from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_COUNT, Metadata
from ...weights.gguf.settings import (
    read_experts,
)
from ..decoder import DecoderSpec
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    return llama_like(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Mistral and Mixtral are stored as Llama too."""
    if file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        return {"model_type": "mixtral", **read_experts(file, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_down.bias" in tensors}
