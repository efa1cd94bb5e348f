"""Gemma 2, 3 and 4."""

from ...files import Json
from ..header import Tensors
from ..metadata import MOST_COUNT, MOST_WIDTH, Metadata
from .common import FULL, SLIDING, read_small_experts, read_windows, require_one_rope

# Keys that only Ollama's converter writes.
_OLLAMA_KEYS = (
    ".rope.global.freq_base",
    ".rope.local.freq_base",
    ".mm.tokens_per_image",
    "tokenizer.ggml.add_padding_token",
)
_GEMMA3_LONG_CONTEXT = 131_072


def gemma2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    require_one_rope(file, config)
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(config, blocks_of_27b=46),
        "attn_logit_softcapping": file.real(".attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.real(".final_logit_softcapping", 30.0) or None,
        **read_windows(file, config, period=2),
    }


def gemma3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    own = _two_ropes(file, config)
    if any(key in file for key in _OLLAMA_KEYS):
        _repair_ollama_ropes(file, own["rope_parameters"], config["max_position_embeddings"])
    scalar = _query_scalar(config, blocks_of_27b=62)
    return own | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _repair_ollama_ropes(file: Metadata, ropes: Json, context: int) -> None:
    """Ollama's files of Gemma 3 have other keys for the bases, and leave the scaling out."""
    if ".rope.freq_base" not in file:
        ropes[FULL]["rope_theta"] = file.real(".rope.global.freq_base", 1_000_000.0)
    if ".rope.freq_base_swa" not in file:
        ropes[SLIDING]["rope_theta"] = file.real(".rope.local.freq_base", 10_000.0)
    if ".rope.scaling.factor" not in file and context >= _GEMMA3_LONG_CONTEXT:
        ropes[FULL] |= {"rope_type": "linear", "factor": 8.0}


def gemma4(file: Metadata, tensors: Tensors, config: Json) -> Json:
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
        if kind == FULL
        for name in ("v", "qkv")
    }
    own |= {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "head_dim": file.integer(".attention.key_length_swa", MOST_COUNT),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": values.isdisjoint(tensors),
    }
    if file.integer(".expert_count", MOST_COUNT, default=0, least=0):
        own |= read_small_experts(file)
        own |= {"enable_moe_block": True, "top_k_experts": own.pop("num_experts_per_tok")}
    return own


def _two_ropes(file: Metadata, config: Json) -> Json:
    """Returns what Gemma 3 and 4 share. Their blocks with a window have a RoPE of their own."""
    local = {"rope_type": "default", "rope_theta": file.real(".rope.freq_base_swa", 10_000.0)}
    return {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "final_logit_softcapping": file.real(".final_logit_softcapping", 0.0) or None,
        **read_windows(file, config, period=6),
    }


def _query_scalar(config: Json, blocks_of_27b: int) -> int:
    """The file lacks it. It is the size of a head in each Gemma but the largest."""
    if config["num_hidden_layers"] == blocks_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])
