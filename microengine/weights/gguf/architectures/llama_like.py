"""Llama, and the architectures that differ from it in a few settings."""

from ...files import Json
from ..header import Tensors
from ..metadata import MOST_COUNT, MOST_POSITIONS, MOST_WIDTH, Metadata
from ..rope import original_context, read_factors
from ..source import LONGROPE_FACTORS
from .common import FULL, SLIDING, read_experts, read_windows

_SMOLLM3_NOPE_PERIOD = 4


def llama(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Mistral and Mixtral are stored as Llama too."""
    if file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        return {"model_type": "mixtral", **read_experts(file, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_down.bias" in tensors}


def mistral3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Mistral Small 3 is Llama. Ministral 3 also scales its queries by their position."""
    rope = config["rope_parameters"]
    strength = file.real(".rope.scaling.yarn_log_multiplier", 0.0)
    if strength and rope["rope_type"] == "yarn":
        rope = rope | {"mscale": 1.0, "mscale_all_dim": strength}
    own = llama(file, tensors, config)
    if beta := file.real(".attention.temperature_scale", 0.0):
        original = original_context(file)
        rope = rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
        own = {"model_type": "ministral3"}
    return own | {"rope_parameters": rope}


def smollm3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own: Json = {"model_type": "smollm3", "no_rope_layer_interval": _SMOLLM3_NOPE_PERIOD}
    if ".attention.rope_pattern" in file:
        num_blocks = config["num_hidden_layers"]
        own["no_rope_layers"] = file.for_each_block(".attention.rope_pattern", num_blocks, most=1)
    return own | {"mlp_bias": "blk.0.ffn_down.bias" in tensors}


def granite(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Granite 4 is stored as Granite 3, unless it has Mamba layers. A scale of 0 means none."""
    if not file.flag(".rope.scaling.finetuned", True):
        raise file.fault(".rope.scaling.finetuned", "turns RoPE off, which is not supported")
    own = {
        "attention_multiplier": file.real(".attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": file.real(".embedding_scale", 0.0) or 1.0,
        "residual_multiplier": file.real(".residual_scale", 0.0) or 1.0,
        "logits_scaling": file.real(".logit_scale"),
    }
    if not file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        return own | {"model_type": "granite", "mlp_bias": "blk.0.ffn_down.bias" in tensors}
    own |= read_experts(file, "num_local_experts")
    shared = file.integer(".expert_shared_feed_forward_length", MOST_WIDTH, default=0, least=0)
    if shared:
        return own | {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return own | {"model_type": "granitemoe"}


def phi3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Phi-4 is stored as Phi-3. llama.cpp does not apply the sliding window that a file names."""
    rope = config["rope_parameters"]
    original = original_context(file)
    own = {"model_type": "phi3", "original_max_position_embeddings": original}
    attention_factor = file.real(".rope.scaling.attn_factor", 1.0)
    if tensors.keys().isdisjoint(LONGROPE_FACTORS.values()):
        if attention_factor != 1:
            raise file.fault(".rope.scaling.attn_factor", "is supported only with longrope")
        return own

    if rope["rope_type"] != "default":
        raise file.fault(".rope.scaling.factor", "cannot go with longrope's factors")
    num_pairs = file.integer(".rope.dimension_count", MOST_COUNT, config["head_dim"]) // 2
    longrope = {
        "rope_type": "longrope",
        "original_max_position_embeddings": original,
        "factor": config["max_position_embeddings"] / original,
        "attention_factor": attention_factor,
    }
    for field, name in LONGROPE_FACTORS.items():
        longrope[field] = read_factors(file, tensors, name, num_pairs)
    return own | {"rope_parameters": rope | longrope}


def olmo2(file: Metadata, tensors: Tensors, config: Json) -> Json:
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
