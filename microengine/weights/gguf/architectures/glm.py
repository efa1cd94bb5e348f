"""GLM-4.5 and GLM-4.7-Flash, whose experts are DeepSeek-V3's."""

from ...files import Json
from ..header import Tensors
from ..metadata import MOST_COUNT, MOST_WIDTH, Metadata
from .common import read_experts

_SOFTMAX = 1  # values of `expert_gating_func`
_SIGMOID = 2
_FLASH_VOCAB_SIZE = 154_880


def glm4_moe(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {
        "model_type": "glm4_moe",
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        # Without this, transformers would turn half of each head.
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        **_routing(file, default_gating=_SIGMOID),
    }


def deepseek2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    """GLM-4.7-Flash is stored under DeepSeek's name, and has its latent attention."""
    rope = config["rope_parameters"]
    if rope["rope_type"] != "default":
        raise file.fault(".rope.scaling.type", "is not supported with latent attention")
    rope_dim = file.integer(".rope.dimension_count", MOST_COUNT)
    key_dim = file.integer(".attention.key_length_mla", MOST_COUNT)
    query_rank = file.integer(".attention.q_lora_rank", MOST_WIDTH, default=0, least=0)
    # The first files of GLM-4.7-Flash do not name their gating function.
    is_flash = config["vocab_size"] == _FLASH_VOCAB_SIZE
    return {
        "model_type": "deepseek_v3",
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rope_dim,
        "rope_parameters": {"rope_type": "default", "rope_theta": rope["rope_theta"]},
        "q_lora_rank": query_rank or None,
        "kv_lora_rank": file.integer(".attention.kv_lora_rank", MOST_COUNT),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": file.integer(".attention.value_length_mla", MOST_COUNT),
        **_routing(file, default_gating=_SIGMOID if is_flash else _SOFTMAX),
    }


def _routing(file: Metadata, default_gating: int) -> Json:
    def count(key: str) -> int:
        return file.integer(key, MOST_COUNT, default=0, least=0)

    if (count(".expert_gating_func") or default_gating) != _SIGMOID:
        raise file.fault(".expert_gating_func", f"must be {_SIGMOID}, for a sigmoid")
    num_groups = count(".expert_group_count")
    return {
        "first_k_dense_replace": count(".leading_dense_block_count"),
        "moe_intermediate_size": file.integer(".expert_feed_forward_length", MOST_WIDTH),
        "n_shared_experts": count(".expert_shared_count"),
        "n_group": num_groups or 1,
        "topk_group": count(".expert_group_used_count") if num_groups > 1 else 1,
        "norm_topk_prob": file.flag(".expert_weights_norm", False),
        "routed_scaling_factor": file.real(".expert_weights_scale", 0.0) or 1.0,
        **read_experts(file, "n_routed_experts"),
    }
