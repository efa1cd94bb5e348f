"""Qwen3, whose queries and keys have a norm for each head."""

from typing import Any

from ..decoder import DecoderSpec
from .common import sliding_windows
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    return llama_like(
        config,
        windows=sliding_windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
    )
