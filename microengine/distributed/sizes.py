"""Says which models can be split, and over how many ranks."""

from typing import Any

from ..errors import InvalidInputError
from ..models.checkpoint import Checkpoint


def check_divides(checkpoint: Checkpoint, size: int) -> None:
    """Refuses a model that cannot be split over `size` ranks."""
    if checkpoint.spec is None:
        reason = f"tensor_parallel_size needs the native decoder, and {checkpoint.why_not_native}"
    elif checkpoint.spec.why_unsplit:
        reason = (
            f"tensor_parallel_size gives each rank some heads, and {checkpoint.spec.why_unsplit}"
        )
    else:
        reason = None
    if reason:
        raise InvalidInputError(
            f"{checkpoint.name} ({checkpoint.config.model_type}) cannot be split: {reason}",
            "tensor_parallel_size",
        )
    config = checkpoint.text_config
    if not _divides(config, size):
        candidates = range(1, config.num_attention_heads + 1)
        sizes = ", ".join(str(ranks) for ranks in candidates if _divides(config, ranks))
        raise InvalidInputError(
            f"tensor_parallel_size={size} does not divide {checkpoint.name}'s heads; "
            f"the sizes that do are {sizes}",
            "tensor_parallel_size",
        )


def _divides(config: Any, ranks: int) -> bool:
    for block in config.per_layer_config:
        if not _divides_heads(block.num_attention_heads, block.num_key_value_heads, ranks):
            return False
    if hasattr(config, "linear_num_value_heads"):
        return _divides_heads(config.linear_num_value_heads, config.linear_num_key_heads, ranks)
    return True


def _divides_heads(heads: int, shared_heads: int, ranks: int) -> bool:
    """Heads must divide evenly. Those that they share may instead be repeated on several ranks."""
    return heads % ranks == 0 and (shared_heads % ranks == 0 or ranks % shared_heads == 0)
