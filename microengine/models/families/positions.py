"""Reads how a config encodes positions, and how many it allows."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...weights.elementary import PortablePowers, power
from ..layers.rope import NUM_AXES, Rope
from .support import require

# The other types change their frequencies with the longest sequence in the batch.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
# So does longrope, but we keep to one set of its factors: see `use_long_factors`.
_SINGLE_ROPE_TYPES = (*_ROPE_TYPES, "longrope")


def rope_of(
    config: Any, head_dim: int, layer_type: str | None = None, partial: bool = False
) -> Rope:
    """Returns a config's RoPE, or that of one of its layer types.

    With `partial`, the family honours `partial_rotary_factor`, and turns only a head's start.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = parameters["rope_type"]
    share = parameters.get("partial_rotary_factor", 1)
    require("rope_type", rope_type, _ROPE_TYPES if layer_type else _SINGLE_ROPE_TYPES)
    if not partial and rope_type != "proportional":  # which gives the rest a frequency of 0
        require("partial_rotary_factor", share, (1,))
    if not 0 < share <= 1:
        raise ValueError(f"partial_rotary_factor is {share}, but must be above 0 and at most 1")

    width = int(head_dim * share)
    if rope_type == "longrope":
        _check_longrope(parameters, num_pairs=(width + 1) // 2)
    if rope_type == "default":
        exponents = torch.arange(0, width, 2).float() / width
        frequencies = 1 / power(parameters["rope_theta"], exponents)
        scale = 1.0
    else:
        with PortablePowers():
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    # A GGUF file stores the effect of Llama 3's scaling or Gemma 4's, and not their settings.
    if hasattr(config, "rope_divisors") and layer_type != "sliding_attention":
        frequencies = frequencies / torch.tensor(config.rope_divisors)
    return Rope(frequencies.float(), scale)


def _check_longrope(parameters: dict[str, Any], num_pairs: int) -> None:
    for name in ("short_factor", "long_factor"):
        factors = parameters[name]
        if len(factors) != num_pairs or not all(factor > 0 for factor in factors):
            raise ValueError(f"{name} must hold {num_pairs} positive numbers")


def no_rope(head_dim: int) -> Rope:
    """Returns the RoPE of a layer that encodes no positions (NoPE): every angle is 0."""
    return Rope(torch.zeros(head_dim // 2, dtype=torch.float32), scale=1.0)


def with_axes_in_runs(rope: Rope, sections: list[int]) -> Rope:
    """Returns M-RoPE in which runs of frequencies follow time, height and width."""
    if sum(sections) != len(rope.frequencies):
        raise ValueError(f"mrope_section must add up to {len(rope.frequencies)}")
    axes = [index % NUM_AXES for index, length in enumerate(sections) for _ in range(length)]
    return Rope(rope.frequencies, rope.scale, torch.tensor(axes, dtype=torch.int32))


def with_axes_in_turn(rope: Rope, sections: list[int]) -> Rope:
    """Returns M-RoPE in which the axes take turns until height and width have their sections."""
    axes = torch.zeros(len(rope.frequencies), dtype=torch.int32)
    for axis in range(1, NUM_AXES):
        axes[axis : NUM_AXES * sections[axis] : NUM_AXES] = axis
    return Rope(rope.frequencies, rope.scale, axes)


def longrope_context(config: Any) -> int | None:
    """Returns the context that longrope's short factors are for, if the config has longrope."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return None
    original = parameters.get("original_max_position_embeddings")
    return int(original or config.original_max_position_embeddings)


def use_long_factors(config: Any) -> None:
    """Makes longrope take its long factors at every length.

    transformers switches to them when a batch outgrows the original context, so that a token's
    result depends on its batch. Here one set holds for an engine's whole life.
    """
    config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]


def max_positions(config: Any) -> int:
    declared: int = config.max_position_embeddings
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "yarn":
        return declared
    # Qwen's recipe adds the factor, and leaves max_position_embeddings as it was.
    extended = parameters["original_max_position_embeddings"] * (parameters["factor"] or 1)
    return max(declared, int(extended))
