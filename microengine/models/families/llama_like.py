"""What the families share whose blocks are attention and then a gated MLP."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..decoder import DecoderSpec
from ..layers.attention import Attention, AttentionConfig
from ..layers.layer import LayerFactory
from ..layers.mlp import GatedMLP, MLPConfig
from ..layers.rope import Rope

# The other types change their frequencies with the longest sequence in the batch.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MAX_HEAD_DIM = 512
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
)


class UnsupportedConfigError(Exception):
    """A config is valid, but asks for something that the native layers would get wrong."""


def llama_like(
    config: Any,
    *,
    windows: Sequence[int | None] | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> DecoderSpec:
    """Describes a Llama-like decoder. `windows` has each block's sliding window, if it has one."""
    for name in _SIZES:
        if getattr(config, name) < 1:
            raise ValueError(f"{name} is {getattr(config, name)}, but must be at least 1")
    _require("hidden_act", config.hidden_act, ("silu", "swish"))
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")

    head_dim = _head_dim(config)
    attention = AttentionConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        rope=_rope(config, head_dim),
        window=None,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
    )
    mlp = MLPConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        bias=mlp_bias,
    )

    layers: list[LayerFactory] = []
    for index, window in enumerate(windows or [None] * config.num_hidden_layers):
        prefix = f"model.layers.{index}"
        windowed = attention._replace(window=window)
        layers.append(functools.partial(Attention, prefix=prefix, config=windowed))
        layers.append(functools.partial(GatedMLP, prefix=prefix, config=mlp))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=_max_positions(config),
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        layers=layers,
    )


def sliding_windows(config: Any) -> list[int | None]:
    """Returns each block's window. Without `layer_types`, every block has `sliding_window`."""
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [config.sliding_window] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise UnsupportedConfigError(f"its {name} is {value!r} (supported: {choices})")


def _head_dim(config: Any) -> int:
    default = config.hidden_size // config.num_attention_heads
    head_dim: int = getattr(config, "head_dim", None) or default
    if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {head_dim}, but must be even and at most {_MAX_HEAD_DIM}")
    return head_dim


def _rope(config: Any, head_dim: int) -> Rope:
    parameters = config.rope_parameters
    _require("rope_type", parameters["rope_type"], _ROPE_TYPES)
    _require("partial_rotary_factor", parameters.get("partial_rotary_factor", 1), (1,))
    if parameters["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2).float() / head_dim
        return Rope(1 / parameters["rope_theta"] ** exponents, scale=1.0)
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    return Rope(frequencies.float(), scale)


def _max_positions(config: Any) -> int:
    declared: int = config.max_position_embeddings
    parameters = config.rope_parameters
    if parameters["rope_type"] != "yarn":
        return declared
    # Qwen's recipe adds the factor, and leaves max_position_embeddings as it was.
    extended = parameters["original_max_position_embeddings"] * (parameters["factor"] or 1)
    return max(declared, int(extended))
