"""Qwen 2, 3 and 3.5."""

from ...files import Json
from ..header import Tensors
from ..metadata import MOST_COUNT, MOST_WIDTH, Metadata
from .common import FULL, read_small_experts


def qwen2(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"model_type": "qwen2"}


def qwen3(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"model_type": "qwen3"}


def qwen3_moe(file: Metadata, tensors: Tensors, config: Json) -> Json:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **read_small_experts(file)}


def qwen3_5(file: Metadata, tensors: Tensors, config: Json) -> Json:
    blocks = range(config["num_hidden_layers"])
    value_heads = file.integer(".ssm.time_step_rank", MOST_COUNT)
    sections = file.for_each_block(".rope.dimension_sections", 3, MOST_COUNT)
    rope = {"partial_rotary_factor": 1.0} | config["rope_parameters"] | {"mrope_section": sections}
    return {
        "model_type": "qwen3_5_text",
        "layer_types": [
            "linear_attention" if f"blk.{i}.ssm_a" in tensors else FULL for i in blocks
        ],
        "rope_parameters": rope,
        "linear_conv_kernel_dim": file.integer(".ssm.conv_kernel", MOST_COUNT),
        "linear_num_key_heads": file.integer(".ssm.group_count", MOST_COUNT),
        "linear_key_head_dim": file.integer(".ssm.state_size", MOST_COUNT),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.integer(".ssm.inner_size", MOST_WIDTH) // value_heads,
    }


def qwen3_5_moe(file: Metadata, tensors: Tensors, config: Json) -> Json:
    shared = file.integer(".expert_shared_feed_forward_length", MOST_WIDTH)
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return qwen3_5(file, tensors, config) | read_small_experts(file) | own
