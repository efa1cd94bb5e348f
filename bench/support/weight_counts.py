"""Counts the weights that a token reads, from a model's shape."""

from typing import NamedTuple

from bench.support.random_model import Shape


class WeightCounts(NamedTuple):
    """Numbers of weights in a model's matrices. The embedding is only looked up."""

    common: int  # of the layers, which every token reads
    experts: int  # of all routed experts
    chosen_share: float  # of those, for one token
    output: int
    attention_layers: int

    @classmethod
    def of(cls, shape: Shape) -> "WeightCounts":
        width = shape["hidden_size"]
        num_layers = shape["num_hidden_layers"]
        attention_layers = num_layers // shape.get("full_attention_interval", 1)
        queries = shape["num_attention_heads"] * shape["head_dim"]
        keys = shape["num_key_value_heads"] * shape["head_dim"]
        channels = attention_layers * 2 * (queries + keys)

        if attention_layers < num_layers:
            channels += attention_layers * queries  # the output's gates
            value_heads = shape["linear_num_value_heads"]
            linear_keys = shape["linear_num_key_heads"] * shape["linear_key_head_dim"]
            values = value_heads * shape["linear_value_head_dim"]
            each = 2 * linear_keys + 3 * values + 2 * value_heads
            channels += (num_layers - attention_layers) * each

        num_experts = shape.get("num_experts", 0)
        experts = 0
        chosen_share = 0.0
        if num_experts:
            shared = shape.get("shared_expert_intermediate_size", 0)
            channels += num_layers * (num_experts + 3 * shared)
            experts = num_layers * num_experts * 3 * shape["moe_intermediate_size"] * width
            chosen_share = shape["num_experts_per_tok"] / num_experts
        else:
            channels += num_layers * 3 * shape["intermediate_size"]
        output = shape["vocab_size"] * width
        return cls(channels * width, experts, chosen_share, output, attention_layers)

    @property
    def in_layers(self) -> float:
        """The weights that one token reads in the layers."""
        return self.common + self.experts * self.chosen_share
