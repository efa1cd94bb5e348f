"""What each GGUF architecture adds to the config that all have in common."""

from collections.abc import Callable

from ..files import Json
from .header import Tensors
from .metadata import MOST_COUNT, MOST_POSITIONS, MOST_WIDTH, Metadata

_SLIDING = "sliding_attention"
_FULL = "full_attention"

# Keys that only Ollama's converter writes.
_OLLAMA_KEYS = (
    ".rope.global.freq_base",
    ".rope.local.freq_base",
    ".mm.tokens_per_image",
    "tokenizer.ggml.add_padding_token",
)
_GEMMA3_LONG_CONTEXT = 131_072


def _llama(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Mistral and Mixtral are stored as Llama too."""
    if file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        return {"model_type": "mixtral", **_experts(file, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_down.bias" in tensors}


def _qwen2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"model_type": "qwen2"}


def _qwen3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"model_type": "qwen3"}


def _qwen3_moe(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **_small_experts(file)}


def _qwen3_5(file: Metadata, tensors: Tensors, config: Json) -> Json:
    blocks = range(config["num_hidden_layers"])
    value_heads = file.integer(".ssm.time_step_rank", MOST_COUNT)
    sections = file.for_each_block(".rope.dimension_sections", 3, MOST_COUNT)
    rope = {"partial_rotary_factor": 1.0} | config["rope_parameters"] | {"mrope_section": sections}
    return {
        "model_type": "qwen3_5_text",
        "layer_types": [
            "linear_attention" if f"blk.{i}.ssm_a" in tensors else _FULL for i in blocks
        ],
        "rope_parameters": rope,
        "linear_conv_kernel_dim": file.integer(".ssm.conv_kernel", MOST_COUNT),
        "linear_num_key_heads": file.integer(".ssm.group_count", MOST_COUNT),
        "linear_key_head_dim": file.integer(".ssm.state_size", MOST_COUNT),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.integer(".ssm.inner_size", MOST_WIDTH) // value_heads,
    }


def _qwen3_5_moe(file: Metadata, tensors: Tensors, config: Json) -> Json:
    shared = file.integer(".expert_shared_feed_forward_length", MOST_WIDTH)
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_5(file, tensors, config) | _small_experts(file) | own


def _gpt_oss(file: Metadata, tensors: Tensors, config: Json) -> Json:
    _require_one_rope(file, config)
    return {
        "model_type": "gpt_oss",
        "intermediate_size": file.integer(".expert_feed_forward_length", MOST_WIDTH),
        **_experts(file, "num_local_experts"),
        **_windows(file, config, period=2),
    }


def _gemma2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    _require_one_rope(file, config)
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(config, blocks_of_27b=46),
        "attn_logit_softcapping": file.real(".attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.real(".final_logit_softcapping", 30.0) or None,
        **_windows(file, config, period=2),
    }


def _gemma3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = _two_ropes(file, config)
    if any(key in file for key in _OLLAMA_KEYS):
        _repair_ollama_ropes(file, own["rope_parameters"], config["max_position_embeddings"])
    scalar = _query_scalar(config, blocks_of_27b=62)
    return own | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _repair_ollama_ropes(file: Metadata, ropes: Json, context: int) -> None:
    """Ollama's files of Gemma 3 have other keys for the bases, and leave the scaling out."""
    if ".rope.freq_base" not in file:
        ropes[_FULL]["rope_theta"] = file.real(".rope.global.freq_base", 1_000_000.0)
    if ".rope.freq_base_swa" not in file:
        ropes[_SLIDING]["rope_theta"] = file.real(".rope.local.freq_base", 10_000.0)
    if ".rope.scaling.factor" not in file and context >= _GEMMA3_LONG_CONTEXT:
        ropes[_FULL] |= {"rope_type": "linear", "factor": 8.0}


def _gemma4(file: Metadata, tensors: Tensors, config: Json) -> Json:
    for key in (".embedding_length_per_layer_input", ".attention.shared_kv_layers"):
        if file.integer(key, MOST_WIDTH, default=0, least=0):
            raise file.fault(key, "is not 0: Gemma 4's E2B and E4B run only from safetensors")
    own = _two_ropes(file, config)
    kinds = own["layer_types"]
    by_block = file.for_each_block(".attention.head_count_kv", len(kinds), MOST_COUNT)
    kv_heads = dict(zip(kinds, by_block, strict=True))
    values = {
        f"blk.{i}.attn_{name}.weight"
        for i, kind in enumerate(kinds)
        if kind == _FULL
        for name in ("v", "qkv")
    }
    own |= {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "head_dim": file.integer(".attention.key_length_swa", MOST_COUNT),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads.get(_FULL),
        "attention_k_eq_v": values.isdisjoint(tensors),
    }
    if file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        own |= _small_experts(file)
        own |= {"enable_moe_block": True, "top_k_experts": own.pop("num_experts_per_tok")}
    return own


def _two_ropes(file: Metadata, config: Json) -> Json:
    """Returns what Gemma 3 and 4 share. Their blocks with a window have a RoPE of their own."""
    local = {"rope_type": "default", "rope_theta": file.real(".rope.freq_base_swa", 10_000.0)}
    return {
        "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: local},
        "final_logit_softcapping": file.real(".final_logit_softcapping", 0.0) or None,
        **_windows(file, config, period=6),
    }


def _require_one_rope(file: Metadata, config: Json) -> None:
    theta = config["rope_parameters"]["rope_theta"]
    if file.real(".rope.freq_base_swa", theta) != theta:
        raise file.fault(".rope.freq_base_swa", "must equal rope.freq_base in this architecture")


def _query_scalar(config: Json, blocks_of_27b: int) -> int:
    """The file lacks it. It is the size of a head in each Gemma but the largest."""
    if config["num_hidden_layers"] == blocks_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _windows(file: Metadata, config: Json, period: int) -> Json:
    """By default, the last of every `period` blocks has no window."""
    num_blocks = config["num_hidden_layers"]
    pattern = ".attention.sliding_window_pattern"
    if file.is_array(pattern):
        has_window = file.for_each_block(pattern, num_blocks, most=1)
    else:
        period = file.integer(pattern, MOST_COUNT, default=period)
        has_window = [(index + 1) % period for index in range(num_blocks)]
    return {
        "sliding_window": file.integer(".attention.sliding_window", MOST_POSITIONS),
        "layer_types": [_SLIDING if each else _FULL for each in has_window],
    }


def _experts(file: Metadata, count_name: str) -> Json:
    return {
        count_name: file.integer(".expert_count", MOST_COUNT),
        "num_experts_per_tok": file.integer(".expert_used_count", MOST_COUNT),
    }


def _small_experts(file: Metadata) -> Json:
    """Returns experts whose size is not that of the model's plain MLP."""
    size = file.integer(".expert_feed_forward_length", MOST_WIDTH)
    return {"moe_intermediate_size": size, **_experts(file, "num_experts")}


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Json], Json]] = {
    "llama": _llama,
    "mistral3": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
