"""OLMo 2 and 3, whose layers normalise their results and not their inputs."""

from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import MOST_POSITIONS, Metadata
from ...weights.gguf.settings import (
    FULL,
    SLIDING,
    read_windows,
)
from ...weights.loader import NormStyle
from ..decoder import DecoderSpec
from .common import head_dim_of, mlp_of, sliding_windows
from .llama_like import llama_like
from .positions import rope_of


def describe_2(config: Any) -> DecoderSpec:
    return _olmo(config)


def describe_3(config: Any) -> DecoderSpec:
    """Most blocks have a window, and each type of block has its own RoPE."""
    windows = sliding_windows(config)
    ropes = {kind: rope_of(config, head_dim_of(config), kind) for kind in set(config.layer_types)}
    return _olmo(config, windows=windows, rope=[ropes[kind] for kind in config.layer_types])


def _olmo(config: Any, **options: Any) -> DecoderSpec:
    """`options` are those of `llama_like`."""
    mlp = mlp_of(config, NormStyle(config.rms_norm_eps))
    spec = llama_like(
        config,
        mlp=mlp._replace(norm_name=None, post_norm_name="post_feedforward_layernorm"),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        norm_across_heads=True,
        pre_norm=False,
        post_norm=True,
        **options,
    )
    return spec._replace(why_unsplit="its q_norm and k_norm each span all of them")


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """OLMo 3 is stored as OLMo 2 with windows. Blocks with a window do not scale their RoPE."""
    if not file.integer(".attention.sliding_window", MOST_POSITIONS, default=0, least=0):
        return {"model_type": "olmo2"}
    rope = config["rope_parameters"]
    theta = file.real(".rope.freq_base_swa", rope["rope_theta"])
    local = {"rope_type": "default", "rope_theta": theta}
    return {
        "model_type": "olmo3",
        "rope_parameters": {FULL: rope, SLIDING: local},
        **read_windows(file, config, period=4),
    }
