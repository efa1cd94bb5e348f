"""gpt-oss: attention with sinks and windows, and experts with biases and a clamped gate."""

from typing import Any

from microengine_kernels.settings import Gate

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_WIDTH, Metadata
from ...weights.gguf.settings import (
    read_experts,
    read_windows,
    require_one_rope,
)
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from ..layers.experts import MixtureConfig
from .common import expert_sizes, sliding_windows
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    mixture = MixtureConfig(
        sizes=expert_sizes(config, "num_local_experts", "intermediate_size", "num_experts_per_tok"),
        top_k=config.num_experts_per_tok,
        norms=NormStyle(config.rms_norm_eps),
        gate=Gate(slope=config.swiglu_alpha, limit=config.swiglu_limit, offset=1.0),
        router_name="router",
        biased=True,
    )
    return llama_like(
        config,
        windows=sliding_windows(config),
        mixtures=dict.fromkeys(range(config.num_hidden_layers), mixture),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        sinks=True,
    )


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    require_one_rope(file, config)
    return {
        "intermediate_size": file.integer(".expert_feed_forward_length", MOST_WIDTH),
        **read_experts(file, "num_local_experts"),
        **read_windows(file, config, period=2),
    }
