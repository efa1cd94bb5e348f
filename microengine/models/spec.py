"""Reads the native decoder's shape from a model's config, and refuses what it would get wrong."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..errors import ModelLoadError, one_line
from ..weights.hub import quantised

MEDIA_KINDS = {"idefics3": ("image",)} | dict.fromkeys(
    ["qwen2_5_omni", "qwen3_omni_moe"], ("image", "audio", "video")
)
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The other kinds change their frequencies with the longest sequence, so a batch would change the answer.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MAX_HEAD_DIM = 512
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
)


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    max_positions: int
    norm_eps: float
    rope_frequencies: Tensor  # [head_dim / 2]
    rope_scale: float
    qk_norm: bool
    biased: frozenset[str]  # the projections that have a bias
    tied: bool

    @property
    def num_layers(self) -> int:
        return len(self.windows)


def read_spec(model: str, raw: dict[str, Any]) -> tuple[PreTrainedConfig, DecoderSpec | None]:
    """`raw` is the content of config.json. There is no spec for a model that needs the adapter."""
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise quantised(model, f"quantised ({str(method or 'unnamed method').upper()})")
    kind = raw.get("model_type")
    if not isinstance(kind, str) or not (
        kind in MEDIA_KINDS or kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ):
        raise ModelLoadError(
            f"{model} is not supported: transformers has no causal language model for its model_type {kind!r}, "
            "and no code from a model's repository is run",
            "model",
        )
    try:
        config = AutoConfig.for_model(**raw)
        for architecture in config.architectures or ():
            if not architecture.endswith(
                ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "OmniModel")
            ):
                raise ModelLoadError(
                    f"{model} is not supported: its architecture is {architecture!r}", "model"
                )
        text = config.get_text_config() if kind == "idefics3" else config
        return config, _from_config(model, text) if text.model_type in _FAMILIES else None
    except ModelLoadError:
        raise
    except Exception as error:  # transformers' validation raises many unrelated types
        raise ModelLoadError(
            f"{model} has an invalid config.json: {one_line(error)}", "model"
        ) from error


def _require(model: str, name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ModelLoadError(
            f"{model} is not supported: its {name} is {value!r} (supported: {choices})", "model"
        )


def _from_config(model: str, config: Any) -> DecoderSpec:
    for name in _SIZES:
        if getattr(config, name) < 1:
            raise ValueError(f"{name} is {getattr(config, name)}, but must be at least 1")
    rope = config.rope_parameters
    _require(model, "hidden_act", config.hidden_act, ("silu", "swish"))
    _require(model, "rope_type", rope["rope_type"], _ROPE_TYPES)
    _require(model, "partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {head_dim}, but must be even and at most {_MAX_HEAD_DIM}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")

    if rope["rope_type"] == "default":
        frequencies, scale = (
            1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim),
            1.0,
        )
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    max_positions = config.max_position_embeddings
    if (
        rope["rope_type"] == "yarn"
    ):  # Qwen's recipe adds the factor and leaves max_position_embeddings as it was
        max_positions = max(
            max_positions, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1))
        )

    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        max_positions=max_positions,
        norm_eps=config.rms_norm_eps,
        rope_frequencies=frequencies.float(),
        rope_scale=scale,
        qk_norm=config.model_type == "qwen3",
        biased=_biased(config),
        tied=config.tie_word_embeddings,
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _biased(config: Any) -> frozenset[str]:
    names = ["q_proj", "k_proj", "v_proj"] if config.model_type == "qwen2" else []
    if config.model_type in ("llama", "qwen3") and config.attention_bias:
        names += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if config.model_type == "llama" and config.mlp_bias:
        names += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(names)
