"""Ministral 3, which is Mistral with queries that grow beyond the original context."""

from typing import Any

from microengine_kernels.settings import QueryScaling

from ..decoder import DecoderSpec
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    beta = config.rope_parameters.get("llama_4_scaling_beta")
    period = config.rope_parameters.get("original_max_position_embeddings")
    if beta is None:
        raise ValueError("rope_parameters must have llama_4_scaling_beta")
    if not isinstance(period, int) or period < 1:
        raise ValueError("rope_parameters must have a positive original_max_position_embeddings")
    return llama_like(
        config,
        windows=[config.sliding_window] * config.num_hidden_layers,
        query_scaling=QueryScaling(float(beta), period),
    )
