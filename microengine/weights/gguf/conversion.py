"""Undoes what llama.cpp's converter does to some of a model's tensors."""

from typing import Any

import torch
from torch import Tensor

from microengine_kernels.blocks import BlockWeight

from ..elementary import log
from ..source import Stored

_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text")
_PAIRS_SIDE_BY_SIDE = (
    "llama",
    "mixtral",
    "ministral3",
    "smollm3",
    "granite",
    "granitemoe",
    "granitemoeshared",
    "granitemoehybrid",
    "nemotron_h",
)
_BY_VALUE_CHANNEL = ("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight")
_BY_VALUE_HEAD = ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")


def restore(name: str, stored: Stored, config: dict[str, Any]) -> Stored:
    """Returns the tensor that transformers has under this name."""
    family = config["model_type"]
    if family in _PAIRS_SIDE_BY_SIDE and (".q_proj." in name or ".k_proj." in name):
        return _rows(stored, _pairs_as_halves(stored.shape[0], config["head_dim"]))
    if name.endswith("A_log"):  # which is stored as -exp(A_log)
        stored = log(-as_floats(stored))
    if ".linear_attn." in name:
        return _restore_delta_net(name, stored, config)
    if family in _NORMS_PLUS_ONE and len(stored.shape) == 1 and "norm" in name:
        return as_floats(stored) - 1
    return stored


def _pairs_as_halves(num_rows: int, head_dim: int) -> Tensor:
    """llama.cpp turns a head's neighbouring channels together, and transformers its two halves."""
    return torch.arange(num_rows).view(-1, head_dim // 2, 2).mT.flatten()


def _restore_delta_net(name: str, stored: Stored, config: dict[str, Any]) -> Stored:
    """The file has the first value head of every key head, then the second of each, and so on."""
    key_heads = config["linear_num_key_heads"]
    head_dim = config["linear_value_head_dim"]
    heads = torch.arange(config["linear_num_value_heads"]).view(-1, key_heads).T.flatten()
    channels = (heads[:, None] * head_dim + torch.arange(head_dim)).flatten()

    if name.endswith(_BY_VALUE_HEAD):
        return _rows(stored, heads)
    if name.endswith(_BY_VALUE_CHANNEL):  # any queries and keys come first
        first = stored.shape[0] - len(channels)
        return _rows(stored, torch.cat([torch.arange(first), first + channels]))
    if name.endswith("out_proj.weight"):
        return stored.columns(channels) if isinstance(stored, BlockWeight) else stored[:, channels]
    return stored


def _rows(stored: Stored, order: Tensor) -> Stored:
    return stored.rows(order) if isinstance(stored, BlockWeight) else stored[order]


def as_floats(stored: Stored) -> Tensor:
    return stored.dequantize() if isinstance(stored, BlockWeight) else stored.float()
