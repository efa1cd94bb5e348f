"""The model families, by their config's `model_type`. No other module looks at that."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .decoder import DecoderSpec
from .families import llama, mistral, qwen2, qwen3


class Family(NamedTuple):
    """What the engine knows about one `model_type`.

    The test suite holds every listed family to transformers. One that is not listed runs on the
    adapter, and must match its own plain forward pass at load.
    """

    describe: Callable[[Any], DecoderSpec] | None = None  # for a native family
    wraps_decoder: bool = False  # whether its `text_config` names the family of its decoder
    adapter_splits: bool = False  # whether the adapter can split it over ranks
    # Where its multi-token-prediction head is stored, if it has one.
    mtp: Literal["own_module", "extra_layer"] | None = None
    media_kinds: tuple[str, ...] = ()
    omni_processor: str | None = None  # transformers' class, where AutoProcessor needs torchvision


_OMNI_MEDIA = ("image", "audio", "video")

FAMILIES = {
    "llama": Family(llama.describe),
    "mistral": Family(mistral.describe),
    "qwen2": Family(qwen2.describe),
    "qwen3": Family(qwen3.describe),
    "idefics3": Family(wraps_decoder=True, media_kinds=("image",)),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "phi3": Family(),
    "olmo2": Family(),
    "qwen3_moe": Family(adapter_splits=True),
    "qwen3_next": Family(adapter_splits=True, mtp="own_module"),
    "qwen3_5": Family(adapter_splits=True, mtp="own_module"),
    "qwen3_5_moe": Family(adapter_splits=True, mtp="own_module"),
    "deepseek_v3": Family(adapter_splits=True, mtp="extra_layer"),
    "gemma2": Family(adapter_splits=True),
    "gemma3_text": Family(adapter_splits=True),
    "qwen2_5_omni": Family(media_kinds=_OMNI_MEDIA, omni_processor="Qwen2_5OmniProcessor"),
    "qwen3_omni_moe": Family(media_kinds=_OMNI_MEDIA, omni_processor="Qwen3OmniMoeProcessor"),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())


def is_tested(model_type: str) -> bool:
    """Returns whether the test suite has run this family on the adapter."""
    return model_type in FAMILIES and not FAMILIES[model_type].wraps_decoder


def names_where(condition: Callable[[Family], object]) -> str:
    """Lists some families, for an error message."""
    return ", ".join(name for name, family in FAMILIES.items() if condition(family))
