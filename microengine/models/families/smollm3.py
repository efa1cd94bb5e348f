"""SmolLM3, which is Llama with no RoPE in some blocks."""

from typing import Any

from ...weights.files import Json
from ...weights.gguf.header import Tensors
from ...weights.gguf.metadata import Metadata
from ..decoder import DecoderSpec
from .common import head_dim_of, sliding_windows
from .llama_like import llama_like
from .positions import no_rope, rope_of

_NOPE_PERIOD = 4  # which a GGUF file does not state


def describe(config: Any) -> DecoderSpec:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise ValueError("no_rope_layers must have an entry for each layer")
    rope = rope_of(config, head_dim_of(config))
    nope = no_rope(head_dim_of(config))
    spec = llama_like(
        config,
        windows=sliding_windows(config),
        # Despite its name, the list has 1 for a block that has RoPE.
        rope=[rope if has_rope else nope for has_rope in config.no_rope_layers],
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    return spec._replace(has_outliers=True)


def from_gguf(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own: Json = {"model_type": "smollm3", "no_rope_layer_interval": _NOPE_PERIOD}
    if ".attention.rope_pattern" in file:
        num_blocks = config["num_hidden_layers"]
        own["no_rope_layers"] = file.for_each_block(".attention.rope_pattern", num_blocks, most=1)
    return own | {"mlp_bias": "blk.0.ffn_down.bias" in tensors}
