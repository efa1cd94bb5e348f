"""The thinkers of Qwen2.5-Omni and Qwen3-Omni, whose decoders are Qwen's with M-RoPE."""

import functools
from typing import Any

from ..decoder import DecoderSpec
from ..layers.deep_stack import DeepStack
from . import qwen3_moe
from .common import head_dim_of, sliding_windows
from .llama_like import llama_like
from .positions import rope_of, with_axes_in_runs, with_axes_in_turn

_LAYERS_PER_BLOCK = 2


def describe_2_5(config: Any) -> DecoderSpec:
    text = config.thinker_config.text_config
    sections = text.rope_parameters.get("mrope_section", [16, 24, 24])
    rope = with_axes_in_runs(rope_of(text, head_dim_of(text)), sections)
    return llama_like(text, windows=sliding_windows(text), rope=rope, qkv_bias=True)


def describe_3(config: Any) -> DecoderSpec:
    thinker = config.thinker_config
    text = thinker.text_config
    sections = text.rope_parameters.get("mrope_section", [24, 20, 20])
    spec = qwen3_moe.describe(text, with_axes_in_turn(rope_of(text, head_dim_of(text)), sections))

    layers = list(spec.layers)
    for part in range(len(thinker.vision_config.deepstack_visual_indexes), 0, -1):
        layers.insert(part * _LAYERS_PER_BLOCK, functools.partial(DeepStack, part=part))
    return spec._replace(layers=layers)
