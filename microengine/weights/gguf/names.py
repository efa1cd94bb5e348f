"""Finds where a GGUF file keeps what transformers has a name for."""

import enum
import re
from typing import NamedTuple


class Share(enum.Enum):
    """Which rows of a stored tensor are meant. Some files join the projections of one input."""

    ALL = enum.auto()
    FIRST = enum.auto()
    BEFORE_LAST = enum.auto()  # as many rows follow it as it has
    LAST = enum.auto()


class TensorLocation(NamedTuple):
    tensor: str
    share: Share = Share.ALL
    expert: int | None = None  # or the head, in a tensor that stacks them


# Each has its usual name first.
_OUTSIDE_BLOCKS = {
    "model.embed_tokens": ["token_embd"],
    "model.norm": ["output_norm", "token_embd_norm"],
    "lm_head": ["output"],
    "model.embed_tokens_per_layer": ["per_layer_token_embd"],
    "model.per_layer_model_projection": ["per_layer_model_proj"],
    "model.per_layer_projection_norm": ["per_layer_proj_norm"],
    "model.hyper_connection_mixer.hc_norm": ["output_hc_norm"],
    "model.hyper_connection_mixer.input_mix_weight_down": ["output_hc_down"],
    "model.hyper_connection_mixer.input_mix_weight_up": ["output_hc_up"],
}
_MTP = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
# Modules within a block. The name of a tensor adds ".weight" or ".bias" on both sides.
_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "heads.k_b_proj": "attn_k_b",
    "heads.v_b_proj": "attn_v_b",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
    "shared_mlp.gate_proj": "ffn_gate_shexp",
    "shared_mlp.up_proj": "ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # Gemma 4's small models
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    # LFM
    "operator_norm": "attn_norm",
    "post_operator_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "post_ffn_norm": "post_ffw_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.g_proj": "attn_gate",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
    # Mamba-2, and the rest of Nemotron-H
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
    "norm": "attn_norm",
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
    # Qwen4
    "attn_hyper_connection.hc_norm": "hc_attn_norm",
    "attn_hyper_connection.input_mix_weight_down": "hc_attn_down",
    "attn_hyper_connection.input_mix_weight_up": "hc_attn_up",
    "attn_hyper_connection.block_inject_weight": "hc_attn_inject",
    "mlp_hyper_connection.hc_norm": "hc_ffn_norm",
    "mlp_hyper_connection.input_mix_weight_down": "hc_ffn_down",
    "mlp_hyper_connection.input_mix_weight_up": "hc_ffn_up",
    "mlp_hyper_connection.block_inject_weight": "hc_ffn_inject",
    "self_attn.indexer.q_proj": "indexer.q_proj",
    "self_attn.indexer.k_proj": "indexer.k_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.norm_key": "ple_norm_key",
    "ple.norm_query": "ple_norm_query",
    "ple.norm_conv": "ple_norm_conv",
    "ple.conv1d": "ple_conv1d",
    # GLM's MTP head is one more block, with these besides.
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
}
# Where to look for a module that is not under its own name.
_OTHERWISE = {
    "post_attention_layernorm": TensorLocation("ffn_norm"),  # in a block with only two norms
    "self_attn.q_proj": TensorLocation("attn_qkv", Share.FIRST),
    "self_attn.k_proj": TensorLocation("attn_qkv", Share.BEFORE_LAST),
    "self_attn.v_proj": TensorLocation("attn_qkv", Share.LAST),
    "linear_attn.in_proj_qkv": TensorLocation("attn_qkv_gate", Share.FIRST),
    "linear_attn.in_proj_z": TensorLocation("attn_qkv_gate", Share.LAST),
    "linear_attn.in_proj_b": TensorLocation("ssm_beta_alpha", Share.FIRST),
    "linear_attn.in_proj_a": TensorLocation("ssm_beta_alpha", Share.LAST),
    "experts.gate_proj": TensorLocation("ffn_gate_up_exps", Share.FIRST),
    "experts.up_proj": TensorLocation("ffn_gate_up_exps", Share.LAST),
    "shared_mlp.gate_proj": TensorLocation("ffn_gate"),  # in a block with no experts
    "shared_mlp.up_proj": TensorLocation("ffn_up"),
    "shared_mlp.output_linear": TensorLocation("ffn_down"),
    "attn_hyper_connection.input_mix_weight_down": TensorLocation(
        "hc_attn_down_inject", Share.FIRST
    ),
    "attn_hyper_connection.block_inject_weight": TensorLocation("hc_attn_down_inject", Share.LAST),
    "mlp_hyper_connection.input_mix_weight_down": TensorLocation("hc_ffn_down_inject", Share.FIRST),
    "mlp_hyper_connection.block_inject_weight": TensorLocation("hc_ffn_down_inject", Share.LAST),
}
# Tensors within a block that belong to no such module.
_PARAMETERS = {
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}

_IN_BLOCK = re.compile(r"(model|mtp)\.layers\.(\d+)\.(.+)")
# The file stacks a layer's experts in one tensor, and likewise the heads of latent attention.
_IN_STACK = re.compile(r"(?:\w+\.)?(experts|heads)\.(\d+)\.(.+)")
# Nemotron-H calls every kind of layer its block's mixer.
_MIXER = "mixer."
_MIXER_KINDS = ("mamba.", "self_attn.", "mlp.")


def places_of(name: str, num_blocks: int) -> list[TensorLocation]:
    """Returns where a tensor may be, the usual place first. An MTP head is one more block."""
    module, _, leaf = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return [TensorLocation(f"{each}.{leaf}") for each in _OUTSIDE_BLOCKS[module]]
    if module in _MTP:
        return [TensorLocation(f"blk.{num_blocks}.{_MTP[module]}.{leaf}")]
    match = _IN_BLOCK.fullmatch(name)
    if match is None:
        return []
    owner, index, rest = match.groups()
    block = num_blocks + int(index) if owner == "mtp" else int(index)
    return [place._replace(tensor=f"blk.{block}.{place.tensor}") for place in _in_block(rest)]


def _in_block(name: str) -> list[TensorLocation]:
    if name.startswith(_MIXER):
        return [place for kind in _MIXER_KINDS for place in _in_block(name.replace(_MIXER, kind))]
    if name in _PARAMETERS:
        return [TensorLocation(_PARAMETERS[name])]
    expert = None
    if match := _IN_STACK.fullmatch(name):
        expert = int(match[2])
        name = f"{match[1]}.{match[3]}"

    module, _, leaf = name.rpartition(".")
    if module not in _MODULES:
        return []
    places = [TensorLocation(_MODULES[module])]
    if module in _OTHERWISE:
        places.append(_OTHERWISE[module])
    return [TensorLocation(f"{place.tensor}.{leaf}", place.share, expert) for place in places]
