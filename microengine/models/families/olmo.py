"""OLMo 2 and 3, whose layers normalise their results and not their inputs."""

from typing import Any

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
