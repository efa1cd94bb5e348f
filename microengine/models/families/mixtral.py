"""Mixtral, which is Mistral with experts in every block."""

from typing import Any

from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from .common import mixture_of, sliding_windows
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    norms = NormStyle(config.rms_norm_eps)
    mixture = mixture_of(config, norms, count="num_local_experts", inner="intermediate_size")
    mixtures = dict.fromkeys(range(config.num_hidden_layers), mixture._replace(normalize=True))
    return llama_like(config, windows=sliding_windows(config), mixtures=mixtures)
