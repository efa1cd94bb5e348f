"""Works out a model's config.json from a GGUF file's metadata.

Where the file is silent, the value is the one that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping

import torch

from ..files import Json
from .header import TensorInfo
from .metadata import Metadata
from .source import ROPE_DIVISORS, read_rows

Tensors = Mapping[str, TensorInfo]

# These limits keep a damaged file from costing time or memory. Real models are far within them.
_MOST_WIDTH = 1 << 20
_MOST_COUNT = 1024  # of blocks, heads, experts, or a head's channels
_MOST_POSITIONS = 1 << 26

# Each of these would change the answer in a way that no layer here knows.
_UNSUPPORTED_KEYS = (
    ".attention.temperature_scale",
    ".rope.scaling.yarn_log_multiplier",
    ".rope.scaling.attn_factor",
    ".pooling_type",
    "adapter.type",
    "prism.hadamard.version",
)
_YARN_KEYS = {
    "attention_factor": ".rope.scaling.yarn_attn_factor",
    "beta_fast": ".rope.scaling.yarn_beta_fast",
    "beta_slow": ".rope.scaling.yarn_beta_slow",
}
_SLIDING = "sliding_attention"
_FULL = "full_attention"


def read_config(file: Metadata, tensors: Tensors) -> Json:
    describe = _ARCHITECTURES.get(file.architecture)
    if describe is None:
        problem = f"is {file.architecture[:80]!r} (supported: {', '.join(_ARCHITECTURES)})"
        raise file.fault("general.architecture", problem)
    for key in _UNSUPPORTED_KEYS:
        if key in file:
            raise file.fault(key, "asks for a feature that is not supported")
    if not file.flag(".attention.causal", True):
        raise file.fault(".attention.causal", "is false, so the model does not generate text")

    config = _common(file, tensors)
    config |= describe(file, tensors, config)
    if ROPE_DIVISORS in tensors:
        config["rope_divisors"] = _rope_divisors(file, tensors[ROPE_DIVISORS])
    return config


def _common(file: Metadata, tensors: Tensors) -> Json:
    num_blocks = file.integer(".block_count", _MOST_COUNT)
    num_blocks -= file.integer(".nextn_predict_layers", num_blocks - 1, default=0, least=0)
    heads = file.integer(".attention.head_count", _MOST_COUNT)
    config = {
        "num_hidden_layers": num_blocks,
        "vocab_size": len(file.texts("tokenizer.ggml.tokens")),
        "hidden_size": file.integer(".embedding_length", _MOST_WIDTH),
        "max_position_embeddings": file.integer(".context_length", _MOST_POSITIONS),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": _head_dim(file),
        "rms_norm_eps": file.real(".attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if ".attention.head_count_kv" in file:
        config["num_key_value_heads"] = _kv_heads(file, num_blocks)[0]
    if ".feed_forward_length" in file:
        config["intermediate_size"] = file.integer(".feed_forward_length", _MOST_WIDTH, least=0)
    return config


def _head_dim(file: Metadata) -> int:
    width = file.integer(".embedding_length", _MOST_WIDTH)
    heads = file.integer(".attention.head_count", _MOST_COUNT)
    return file.integer(".attention.key_length", _MOST_COUNT, default=width // heads)


def _kv_heads(file: Metadata, num_blocks: int) -> list[int]:
    return file.for_each_block(".attention.head_count_kv", num_blocks, _MOST_COUNT)


def _rope(file: Metadata) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": file.real(".rope.freq_base", 10_000.0)}
    head_dim = _head_dim(file)
    turning = file.integer(".rope.dimension_count", head_dim, default=head_dim)
    if turning < head_dim:
        rope["partial_rotary_factor"] = turning / head_dim

    kind = file.text(".rope.scaling.type", "linear")
    factor = file.real(".rope.scaling.factor", file.real(".rope.scale_linear", 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise file.fault(".rope.scaling.type", f"is {kind[:80]!r} (supported: linear, yarn)")
    if kind == "none" or factor in (0, 1):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = file.integer(".rope.scaling.original_context_length", _MOST_POSITIONS)
        if original * factor > _MOST_POSITIONS:
            raise file.fault(".rope.scaling.factor", f"is {factor}, which is too large")
        rope["original_max_position_embeddings"] = original
        # Older files of gpt-oss do not say that it is the exception.
        rope["truncate"] = file.flag(".rope.scaling.yarn_truncate", file.architecture != "gpt-oss")
        rope |= {name: file.real(key) for name, key in _YARN_KEYS.items() if key in file}
    return rope


def _rope_divisors(file: Metadata, tensor: TensorInfo) -> list[float]:
    shape = (_head_dim(file) // 2,)
    divisors = read_rows(tensor, 0, 1) if tensor.shape == shape else None
    if not isinstance(divisors, torch.Tensor):
        raise file.fault(tensor.name, f"must be {shape[0]} floats")
    return divisors[0].tolist()


def _llama(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """Mistral and Mixtral are stored as Llama too."""
    if file.integer(".expert_count", _MOST_COUNT, default=0, least=0):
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
    value_heads = file.integer(".ssm.time_step_rank", _MOST_COUNT)
    sections = file.for_each_block(".rope.dimension_sections", 3, _MOST_COUNT)
    rope = {"partial_rotary_factor": 1.0} | config["rope_parameters"] | {"mrope_section": sections}
    return {
        "model_type": "qwen3_5_text",
        "layer_types": [
            "linear_attention" if f"blk.{i}.ssm_a" in tensors else _FULL for i in blocks
        ],
        "rope_parameters": rope,
        "linear_conv_kernel_dim": file.integer(".ssm.conv_kernel", _MOST_COUNT),
        "linear_num_key_heads": file.integer(".ssm.group_count", _MOST_COUNT),
        "linear_key_head_dim": file.integer(".ssm.state_size", _MOST_COUNT),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.integer(".ssm.inner_size", _MOST_WIDTH) // value_heads,
    }


def _qwen3_5_moe(file: Metadata, tensors: Tensors, config: Json) -> Json:
    shared = file.integer(".expert_shared_feed_forward_length", _MOST_WIDTH)
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_5(file, tensors, config) | _small_experts(file) | own


def _gpt_oss(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {
        "model_type": "gpt_oss",
        "intermediate_size": file.integer(".expert_feed_forward_length", _MOST_WIDTH),
        **_experts(file, "num_local_experts"),
        **_windows(file, config, period=2),
    }


def _gemma2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(config, blocks_of_27b=46),
        "attn_logit_softcapping": file.real(".attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.real(".final_logit_softcapping", 30.0) or None,
        **_windows(file, config, period=2),
    }


def _gemma3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    scalar = _query_scalar(config, blocks_of_27b=62)
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        **_two_ropes(file, config),
    }


def _gemma4(file: Metadata, tensors: Tensors, config: Json) -> Json:
    for key in (".embedding_length_per_layer_input", ".attention.shared_kv_layers"):
        if file.integer(key, _MOST_WIDTH, default=0, least=0):
            raise file.fault(key, "is not 0: Gemma 4's E2B and E4B run only from safetensors")
    own = _two_ropes(file, config)
    kinds = own["layer_types"]
    kv_heads = dict(zip(kinds, _kv_heads(file, len(kinds)), strict=True))
    values = {
        f"blk.{i}.attn_{name}.weight"
        for i, kind in enumerate(kinds)
        if kind == _FULL
        for name in ("v", "qkv")
    }
    own |= {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "head_dim": file.integer(".attention.key_length_swa", _MOST_COUNT),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads.get(_FULL),
        "attention_k_eq_v": values.isdisjoint(tensors),
    }
    if file.integer(".expert_count", _MOST_COUNT, default=0, least=0):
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
        period = file.integer(pattern, _MOST_COUNT, default=period)
        has_window = [(index + 1) % period for index in range(num_blocks)]
    return {
        "sliding_window": file.integer(".attention.sliding_window", _MOST_POSITIONS),
        "layer_types": [_SLIDING if each else _FULL for each in has_window],
    }


def _experts(file: Metadata, count_name: str) -> Json:
    return {
        count_name: file.integer(".expert_count", _MOST_COUNT),
        "num_experts_per_tok": file.integer(".expert_used_count", _MOST_COUNT),
    }


def _small_experts(file: Metadata) -> Json:
    """Returns experts whose size is not that of the model's plain MLP."""
    size = file.integer(".expert_feed_forward_length", _MOST_WIDTH)
    return {"moe_intermediate_size": size, **_experts(file, "num_experts")}


_ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Json], Json]] = {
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
