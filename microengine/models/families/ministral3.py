"""Ministral 3, which is Mistral with queries that grow beyond the original context."""

from typing import Any

from microengine_kernels.settings import QueryScaling

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import Metadata
from ...weights.gguf.rope import original_context
from ..decoder import DecoderSpec
from . import llama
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


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Mistral Small 3 is Llama. Ministral 3 also scales its queries by their position."""
    rope = config["rope_parameters"]
    strength = file.real(".rope.scaling.yarn_log_multiplier", 0.0)
    if strength and rope["rope_type"] == "yarn":
        rope = rope | {"mscale": 1.0, "mscale_all_dim": strength}
    own = llama.from_gguf(file, tensors, config)
    if beta := file.real(".attention.temperature_scale", 0.0):
        original = original_context(file)
        rope = rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
        own = {"model_type": "ministral3"}
    return own | {"rope_parameters": rope}
