"""Llama, and the models that use its config, such as SmolLM2."""

from typing import Any

from ..decoder import DecoderSpec
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    return llama_like(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
