"""Cuts transformers' modules down to one rank's heads and channels.

transformers' own plans neither replicate KV heads nor split DeltaNet, and their layers cannot take
the packed kernel.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...weights.shard import Channels, Shard
from ..collectives import Collectives


def split_vocabulary(pretrained: Any, collectives: Collectives) -> None:
    """Leaves the embedding and the output layer with this rank's tokens."""
    shard = collectives.shard
    embedding = pretrained.get_input_embeddings()
    head = pretrained.get_output_embeddings()
    vocab_size = len(embedding.weight)
    tied = head.weight is embedding.weight

    embedding.weight = _frozen(shard.vocabulary_rows(embedding.weight))
    embedding.padding_idx = None
    head.weight = embedding.weight if tied else _frozen(shard.vocabulary_rows(head.weight))
    embedding.register_forward_pre_hook(lambda _, inputs: shard.local_ids(inputs[0], vocab_size))
    embedding.register_forward_hook(functools.partial(_sum_over_ranks, collectives))


def split_layers(root: nn.Module, collectives: Collectives) -> None:
    """Splits each attention, DeltaNet and MLP module, and sums its output over the ranks."""
    sum_over_ranks = functools.partial(_sum_over_ranks, collectives)
    for path, module in root.named_modules():
        name = path.rpartition(".")[2]
        if name == "self_attn":
            _split_attention(module, collectives.shard)
            module.register_forward_hook(sum_over_ranks)
        elif name == "mlp":
            _split_mlp(module, collectives.shard)
            module.register_forward_hook(sum_over_ranks)
        elif name == "linear_attn":  # our `DeltaNet` takes its place, and sums by itself
            _split_deltanet(module, collectives.shard)


def _sum_over_ranks(collectives: Collectives, module: nn.Module, inputs: object, out: Any) -> Any:
    if isinstance(out, tuple):
        return collectives.all_reduce(out[0]), *out[1:]
    return collectives.all_reduce(out)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _own_channels(shard: Shard, total: int, num_groups: int | None = None) -> Tensor:
    """Returns the indices of this rank's channels. By default each channel is a group."""
    num_groups = num_groups or total
    return torch.arange(total)[shard.part(Channels(num_groups, total // num_groups))]


def _keep(module: Any, name: str, channels: Tensor, dim: int = 0) -> None:
    whole = getattr(module, name)
    if whole is not None:
        setattr(module, name, _frozen(whole.index_select(dim, channels)))


def _keep_outputs(linear: Any, shard: Shard, num_groups: int | None = None) -> None:
    channels = _own_channels(shard, len(linear.weight), num_groups)
    _keep(linear, "weight", channels)
    _keep(linear, "bias", channels)


def _keep_inputs(linear: Any, shard: Shard, num_groups: int | None = None) -> None:
    _keep(linear, "weight", _own_channels(shard, linear.weight.shape[1], num_groups), dim=1)
    if shard.rank > 0:  # the ranks' results are summed
        linear.bias = None


def _split_attention(module: Any, shard: Shard) -> None:
    heads = module.config.num_attention_heads
    kv_heads = module.config.num_key_value_heads
    projections = {
        "q_proj": heads,
        "k_proj": kv_heads,
        "v_proj": kv_heads,
        "q_b_proj": heads,
        "kv_b_proj": heads,
    }
    for name, num_groups in projections.items():
        if getattr(module, name, None) is not None:
            _keep_outputs(getattr(module, name), shard, num_groups)
    _keep_inputs(module.o_proj, shard, heads)


def _split_mlp(block: Any, shard: Shard) -> None:
    """Gives each rank a slice of every expert, so ranks stay in step whatever the router does."""
    for module in block.modules():
        if hasattr(module, "gate_up_proj"):
            width = module.down_proj.shape[2]
            channels = _own_channels(shard, width)
            _keep(module, "gate_up_proj", torch.cat([channels, width + channels]), dim=1)
            _keep(module, "down_proj", channels, dim=2)
        elif hasattr(module, "gate_proj"):
            _keep_outputs(module.gate_proj, shard)
            _keep_outputs(module.up_proj, shard)
            _keep_inputs(module.down_proj, shard)


class _Part(NamedTuple):
    """One of the outputs that a fused DeltaNet projection holds."""

    width: int
    own: Tensor  # this rank's channels of it


def _split_deltanet(module: Any, shard: Shard) -> None:
    key_heads = module.num_k_heads
    value_heads = module.num_v_heads
    keys = _Part(module.key_dim, _own_channels(shard, module.key_dim, key_heads))
    values = _Part(module.value_dim, _own_channels(shard, module.value_dim, value_heads))
    heads = _Part(value_heads, _own_channels(shard, value_heads))
    # The convolution's channels are the queries, the keys and the values.
    mixed = torch.cat([keys.own, keys.width + keys.own, 2 * keys.width + values.own])
    own_key_heads = len(keys.own) // module.head_k_dim

    if hasattr(module, "in_proj_qkvz"):
        qkvz = _interleaved([keys, keys, values, values], key_heads, own_key_heads)
        _keep(module.in_proj_qkvz, "weight", qkvz)
        _keep(module.in_proj_ba, "weight", _interleaved([heads, heads], key_heads, own_key_heads))
    else:
        _keep(module.in_proj_qkv, "weight", mixed)
        for linear in (module.in_proj_z, module.in_proj_b, module.in_proj_a):
            _keep_outputs(linear, shard, value_heads)
    _keep(module.conv1d, "weight", mixed)
    _keep(module, "dt_bias", heads.own)
    _keep(module, "A_log", heads.own)
    _keep_inputs(module.out_proj, shard, value_heads)

    module.num_k_heads = own_key_heads
    module.num_v_heads = len(heads.own)
    module.key_dim = len(keys.own)
    module.value_dim = len(values.own)
    module.conv_dim = len(mixed)


def _interleaved(parts: list[_Part], key_heads: int, own_key_heads: int) -> Tensor:
    """Returns this rank's rows of a matrix that has a piece of every part for each key head."""
    rows = torch.arange(sum(part.width for part in parts)).view(key_heads, -1)
    rows_of_parts = rows.split([part.width // key_heads for part in parts], dim=1)
    kept = [
        part_rows.flatten()[part.own].view(own_key_heads, -1)
        for part_rows, part in zip(rows_of_parts, parts, strict=True)
    ]
    return torch.cat(kept, dim=1).flatten()
