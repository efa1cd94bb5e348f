"""Qwen3's mixtures of experts."""

from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import Metadata
from ...weights.gguf.settings import (
    read_small_experts,
)
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.experts import MixtureConfig
from ..layers.rope import Rope
from .common import mixture_of, sliding_windows
from .llama_like import llama_like


def describe(config: Any, rope: Rope | None = None) -> DecoderSpec:
    return llama_like(
        config,
        windows=sliding_windows(config),
        mixtures=sparse_blocks(config, NormStyle(config.rms_norm_eps)),
        rope=rope,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
    )


def sparse_blocks(config: Any, norms: NormStyle) -> dict[int, MixtureConfig]:
    """Returns the experts of each block that has them, by Qwen's rule."""
    if not getattr(config, "num_experts", 0):
        return {}
    mixture = mixture_of(config, norms, count="num_experts", inner="moe_intermediate_size")
    step = getattr(config, "decoder_sparse_step", 1)
    dense = getattr(config, "mlp_only_layers", None) or ()
    indices = range(step - 1, config.num_hidden_layers, step)
    return {index: mixture for index in indices if index not in dense}


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"norm_topk_prob": True, **read_small_experts(file)}
