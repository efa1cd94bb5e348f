"""The model families, by their config's `model_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..weights.gguf.config import ConfigReader
from .decoder import DecoderSpec
from .families import (
    deepseek_v3,
    gemma,
    glm4_moe,
    gpt_oss,
    granite,
    lfm,
    llama,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen4,
    qwen_hybrid,
    qwen_omni,
    smollm3,
)


class Family(NamedTuple):
    """What the engine knows about one `model_type`.

    The test suite holds every listed family to transformers. One that is not listed runs on the
    adapter, and must match its own plain forward pass at load.
    """

    describe: Callable[[Any], DecoderSpec] | None = None  # for a native family
    gguf: str | None = None  # its `general.architecture` in a GGUF file
    from_gguf: ConfigReader | None = None
    wraps_decoder: bool = False  # whether its `text_config` names the family of its decoder
    media_kinds: tuple[str, ...] = ()
    tiles_images: bool = False  # whether it cuts an image into tiles of one size
    serves_text_alone: bool = False  # whether it still starts if its encoders cannot
    processor: str | None = None  # transformers' class, where AutoProcessor needs torchvision


_OMNI_MEDIA = ("image", "audio", "video")
_QWEN3_5 = Family(
    wraps_decoder=True, media_kinds=("image",), serves_text_alone=True, processor="Qwen3VLProcessor"
)

FAMILIES = {
    "llama": Family(llama.describe, "llama", llama.from_gguf),
    "mistral": Family(mistral.describe),
    "ministral3": Family(ministral3.describe, "mistral3", ministral3.from_gguf),
    "mixtral": Family(mixtral.describe),
    "qwen2": Family(qwen2.describe, "qwen2"),
    "qwen3": Family(qwen3.describe, "qwen3"),
    "qwen3_moe": Family(qwen3_moe.describe, "qwen3moe", qwen3_moe.from_gguf),
    "qwen3_next": Family(qwen_hybrid.describe_next),
    "qwen3_5_text": Family(qwen_hybrid.describe_3_5, "qwen35", qwen_hybrid.from_gguf),
    "qwen3_5_moe_text": Family(qwen_hybrid.describe_3_5, "qwen35moe", qwen_hybrid.moe_from_gguf),
    "qwen4_text": Family(qwen4.describe),
    "qwen4_moe_text": Family(qwen4.describe),
    "qwen4_exp_text": Family(qwen4.describe, "qwen4exp", qwen4.from_gguf),
    "deepseek_v3": Family(deepseek_v3.describe, "deepseek2", deepseek_v3.from_gguf),
    "gemma2": Family(gemma.describe_2, "gemma2", gemma.from_gguf_2),
    "gemma3_text": Family(gemma.describe_3, "gemma3", gemma.from_gguf_3),
    "gemma4_text": Family(gemma.describe_4, "gemma4", gemma.from_gguf_4),
    "gemma4_unified_text": Family(gemma.describe_4_dense),
    "glm4_moe": Family(glm4_moe.describe, "glm4moe", glm4_moe.from_gguf),
    "glm4_moe_lite": Family(glm4_moe.describe_lite),
    "gpt_oss": Family(gpt_oss.describe, "gpt-oss", gpt_oss.from_gguf),
    "granite": Family(granite.describe, "granite", granite.from_gguf),
    "granitemoe": Family(granite.describe_moe, "granitemoe", granite.from_gguf),
    "granitemoeshared": Family(granite.describe_moe_shared),
    "granitemoehybrid": Family(granite.describe_4, "granitehybrid", granite.hybrid_from_gguf),
    "lfm2": Family(lfm.describe_2, "lfm2", lfm.from_gguf_2),
    "lfm2_moe": Family(lfm.describe_2_moe, "lfm2moe", lfm.moe_from_gguf),
    "lfm3": Family(lfm.describe_3, "lfm3", lfm.from_gguf_3),
    "nemotron_h": Family(nemotron_h.describe, "nemotron_h", nemotron_h.from_gguf),
    "olmo2": Family(olmo.describe_2, "olmo2", olmo.from_gguf),
    "olmo3": Family(olmo.describe_3),
    "phi3": Family(phi3.describe, "phi3", phi3.from_gguf),
    "smollm3": Family(smollm3.describe, "smollm3", smollm3.from_gguf),
    # These wrap one of the decoders above.
    "gemma3": Family(wraps_decoder=True),
    "gemma4": Family(wraps_decoder=True),
    "gemma4_unified": Family(wraps_decoder=True),
    "mistral3": Family(wraps_decoder=True),
    "qwen4": Family(wraps_decoder=True),
    "qwen4_moe": Family(wraps_decoder=True),
    "qwen4_exp": Family(wraps_decoder=True),
    "idefics3": Family(wraps_decoder=True, media_kinds=("image",), tiles_images=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen2_5_omni": Family(
        qwen_omni.describe_2_5, media_kinds=_OMNI_MEDIA, processor="Qwen2_5OmniProcessor"
    ),
    "qwen3_omni_moe": Family(
        qwen_omni.describe_3, media_kinds=_OMNI_MEDIA, processor="Qwen3OmniMoeProcessor"
    ),
    # These run on the transformers backend.
    "gpt2": Family(),
    "gpt_neox": Family(),
}
GGUF_ARCHITECTURES = {row.gguf: (name, row.from_gguf) for name, row in FAMILIES.items() if row.gguf}
GGUF_ARCHITECTURES["nemotron_h_moe"] = GGUF_ARCHITECTURES["nemotron_h"]


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family())


def is_tested(model_type: str) -> bool:
    """Returns whether the test suite has run this family on the transformers backend."""
    return FAMILIES.get(model_type) == Family()
