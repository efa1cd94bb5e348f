"""What each GGUF architecture adds to the config that all have in common."""

from collections.abc import Callable

from ...files import Json
from ..header import Tensors
from ..metadata import Metadata
from . import gemma, glm, gpt_oss, llama_like, qwen

# By `general.architecture`. Each takes the file, its tensors and the common config.
ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Json], Json]] = {
    "llama": llama_like.llama,
    "mistral3": llama_like.mistral3,
    "smollm3": llama_like.smollm3,
    "granite": llama_like.granite,
    "granitemoe": llama_like.granite,
    "phi3": llama_like.phi3,
    "olmo2": llama_like.olmo2,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3_moe,
    "qwen35": qwen.qwen3_5,
    "qwen35moe": qwen.qwen3_5_moe,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": glm.glm4_moe,
    "deepseek2": glm.deepseek2,
    "gpt-oss": gpt_oss.gpt_oss,
}
