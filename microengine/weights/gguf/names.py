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


_OUTSIDE_BLOCKS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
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
}
# Tensors within a block that belong to no such module.
_PARAMETERS = {
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}

_IN_BLOCK = re.compile(r"(model|mtp)\.layers\.(\d+)\.(.+)")
# The file stacks a layer's experts in one tensor, and likewise the heads of latent attention.
_IN_STACK = re.compile(r"(?:mlp\.|block_sparse_moe\.|self_attn\.)?(experts|heads)\.(\d+)\.(.+)")


def places_of(name: str, num_blocks: int) -> list[TensorLocation]:
    """Returns where a tensor may be, the usual place first. An MTP head is one more block."""
    module, _, leaf = name.rpartition(".")
    if module in _OUTSIDE_BLOCKS:
        return [TensorLocation(f"{_OUTSIDE_BLOCKS[module]}.{leaf}")]
    if module in _MTP:
        return [TensorLocation(f"blk.{num_blocks}.{_MTP[module]}.{leaf}")]
    match = _IN_BLOCK.fullmatch(name)
    if match is None:
        return []
    owner, index, rest = match.groups()
    block = num_blocks + int(index) if owner == "mtp" else int(index)
    return [place._replace(tensor=f"blk.{block}.{place.tensor}") for place in _in_block(rest)]


def _in_block(name: str) -> list[TensorLocation]:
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
