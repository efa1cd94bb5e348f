"""Cuts transformers' modules down to one rank's heads and channels.

transformers' own plans neither replicate KV heads nor split DeltaNet, and their layers cannot take the packed kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...weights.shard import Shard


def split_vocabulary(pretrained: Any, shard: Shard) -> None:
    embedding, head = pretrained.get_input_embeddings(), pretrained.get_output_embeddings()
    vocab_size, tied = len(embedding.weight), head.weight is embedding.weight
    embedding.weight, embedding.padding_idx = (
        nn.Parameter(shard.vocabulary(embedding.weight), False),
        None,
    )
    head.weight = embedding.weight if tied else nn.Parameter(shard.vocabulary(head.weight), False)
    embedding.register_forward_pre_hook(lambda _, inputs: shard.own_ids(inputs[0], vocab_size))
    embedding.register_forward_hook(lambda _, inputs, rows: shard.total(rows))


def split_layers(root: nn.Module, shard: Shard) -> None:
    def total(module: nn.Module, inputs: object, out: Any) -> Any:
        return (shard.total(out[0]), *out[1:]) if isinstance(out, tuple) else shard.total(out)

    splitters = {"self_attn": _split_attention, "linear_attn": _split_deltanet, "mlp": _split_mlp}
    for path, module in root.named_modules():
        if split := splitters.get(path.rpartition(".")[2]):
            split(module, shard)
            module.register_forward_hook(total)


def _channels(shard: Shard, total: int, groups: int | None = None) -> Tensor:
    return torch.arange(total)[shard.part(groups or total, total // (groups or total))]


def _keep(module: Any, name: str, channels: Tensor, dim: int = 0) -> None:
    if (whole := getattr(module, name)) is not None:
        setattr(module, name, nn.Parameter(whole.index_select(dim, channels), False))


def _keep_outputs(linear: Any, shard: Shard, groups: int | None = None) -> None:
    channels = _channels(shard, len(linear.weight), groups)
    _keep(linear, "weight", channels)
    _keep(linear, "bias", channels)


def _keep_inputs(linear: Any, shard: Shard, groups: int | None = None) -> None:
    _keep(linear, "weight", _channels(shard, linear.weight.shape[1], groups), dim=1)
    if shard.rank:  # the ranks' results are summed
        linear.bias = None


def _split_attention(module: Any, shard: Shard) -> None:
    heads, kv_heads = module.config.num_attention_heads, module.config.num_key_value_heads
    for name in ("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"):
        if (linear := getattr(module, name, None)) is not None:
            _keep_outputs(linear, shard, kv_heads if name in ("k_proj", "v_proj") else heads)
    _keep_inputs(module.o_proj, shard, heads)


def _split_mlp(block: nn.Module, shard: Shard) -> None:
    """Every rank has a slice of every expert, so they stay in step whatever the router chooses."""
    module: Any
    for module in block.modules():
        if hasattr(module, "gate_up_proj"):
            channels = _channels(shard, width := module.down_proj.shape[2])
            _keep(module, "gate_up_proj", torch.cat([channels, width + channels]), dim=1)
            _keep(module, "down_proj", channels, dim=2)
        elif hasattr(module, "gate_proj"):
            _keep_outputs(module.gate_proj, shard)
            _keep_outputs(module.up_proj, shard)
            _keep_inputs(module.down_proj, shard)


def _split_deltanet(module: Any, shard: Shard) -> None:
    key_heads, heads, key_dim, value_dim = (
        module.num_k_heads,
        module.num_v_heads,
        module.key_dim,
        module.value_dim,
    )
    keys, values = _channels(shard, key_dim, key_heads), _channels(shard, value_dim, heads)
    own = _channels(shard, heads)
    mixed, own_key_heads = (
        torch.cat([keys, key_dim + keys, 2 * key_dim + values]),
        len(keys) // module.head_k_dim,
    )

    def interleaved(*parts: tuple[int, Tensor]) -> Tensor:
        """Takes each part's width and own channels. Qwen3-Next stores a piece of every part for each key head."""
        pieces = torch.arange(sum(width for width, _ in parts)).view(key_heads, -1)
        stored = pieces.split([width // key_heads for width, _ in parts], dim=1)
        kept = [
            rows.flatten()[channels].view(own_key_heads, -1)
            for rows, (_, channels) in zip(stored, parts, strict=True)
        ]
        return torch.cat(kept, dim=1).flatten()

    if hasattr(module, "in_proj_qkvz"):
        _keep(
            module.in_proj_qkvz,
            "weight",
            interleaved(*[(key_dim, keys)] * 2, *[(value_dim, values)] * 2),
        )
        _keep(module.in_proj_ba, "weight", interleaved((heads, own), (heads, own)))
    else:
        _keep(module.in_proj_qkv, "weight", mixed)
        for linear in (module.in_proj_z, module.in_proj_b, module.in_proj_a):
            _keep_outputs(linear, shard, heads)
    _keep(module.conv1d, "weight", mixed)
    _keep(module, "dt_bias", own)
    _keep(module, "A_log", own)
    _keep_inputs(module.out_proj, shard, heads)
    module.num_k_heads, module.num_v_heads = own_key_heads, len(own)
    module.key_dim, module.value_dim, module.conv_dim = len(keys), len(values), len(mixed)
