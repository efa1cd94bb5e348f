"""Which models can be split, and over how many ranks."""

from ..errors import InvalidInputError
from ..models.checkpoint import Checkpoint

_ADAPTED = (
    "qwen3_moe",
    "deepseek_v3",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma2",
    "gemma3_text",
)


def check_divides(checkpoint: Checkpoint, size: int) -> None:
    kind, config = checkpoint.config.model_type, checkpoint.config.get_text_config()
    if checkpoint.spec is None and kind not in _ADAPTED:
        raise InvalidInputError(
            f"{checkpoint.name} ({kind}) cannot be split: tensor_parallel_size needs the native decoder, or one of "
            f"{', '.join(_ADAPTED)}",
            "tensor_parallel_size",
        )
    kinds = [(config.num_attention_heads, config.num_key_value_heads)]
    if hasattr(config, "linear_num_value_heads"):
        kinds.append((config.linear_num_value_heads, config.linear_num_key_heads))

    def divides(ranks: int) -> bool:
        return all(
            heads % ranks == 0 and (shared % ranks == 0 or ranks % shared == 0)
            for heads, shared in kinds
        )

    if not divides(size):
        sizes = ", ".join(map(str, filter(divides, range(1, config.num_attention_heads + 1))))
        raise InvalidInputError(
            f"tensor_parallel_size={size} does not divide {checkpoint.name}'s heads; the sizes that do are {sizes}",
            "tensor_parallel_size",
        )
