"""Reads the settings that several architectures have: windows, experts and Mamba."""

from ..files import Json
from .header import Tensors
from .metadata import MOST_COUNT, MOST_POSITIONS, MOST_WIDTH, Metadata

SLIDING = "sliding_attention"
FULL = "full_attention"


def read_windows(file: Metadata, config: Json, period: int) -> Json:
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
        "layer_types": [SLIDING if each else FULL for each in has_window],
    }


def read_experts(file: Metadata, count_name: str) -> Json:
    return {
        count_name: file.integer(".expert_count", MOST_COUNT),
        "num_experts_per_tok": file.integer(".expert_used_count", MOST_COUNT),
    }


def read_small_experts(file: Metadata) -> Json:
    """Returns experts whose size is not that of the model's plain MLP."""
    size = file.integer(".expert_feed_forward_length", MOST_WIDTH)
    return {"moe_intermediate_size": size, **read_experts(file, "num_experts")}


def read_mamba(file: Metadata, tensors: Tensors) -> Json:
    heads = file.integer(".ssm.time_step_rank", MOST_COUNT)
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": file.integer(".ssm.inner_size", MOST_WIDTH) // heads,
        "mamba_n_groups": file.integer(".ssm.group_count", MOST_COUNT),
        "mamba_d_state": file.integer(".ssm.state_size", MOST_COUNT),
        "mamba_d_conv": file.integer(".ssm.conv_kernel", MOST_COUNT),
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        "mamba_proj_bias": any(name.endswith("ssm_in.bias") for name in tensors),
    }


def require_one_rope(file: Metadata, config: Json) -> None:
    theta = config["rope_parameters"]["rope_theta"]
    if file.real(".rope.freq_base_swa", theta) != theta:
        raise file.fault(".rope.freq_base_swa", "must equal rope.freq_base in this architecture")
