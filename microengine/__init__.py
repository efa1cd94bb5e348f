"""A small LLM inference engine.

The names listed here and in `microengine.ray` are public. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import EngineConfig
from .core.sampling.param_types import RepetitionDetectionParams, StructuredOutputsParams
from .core.sampling.params import SamplingParams
from .errors import ContextLengthError, InvalidInputError, ModelLoadError
from .outputs import CompletionOutput, EngineStats, RequestOutput, TokenLogprob, ToolCall
from .startup.imports import paused_collector

if TYPE_CHECKING:
    from .api.async_engine import AsyncEngine
    from .api.engine import Engine
    from .api.llm import LLM
    from .api.standalone import apply_penalties, sample
    from .lora.registry import LoRARequest

__all__ = [
    "LLM",
    "AsyncEngine",
    "CompletionOutput",
    "ContextLengthError",
    "Engine",
    "EngineConfig",
    "EngineStats",
    "InvalidInputError",
    "LoRARequest",
    "ModelLoadError",
    "RepetitionDetectionParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokenLogprob",
    "ToolCall",
    "apply_penalties",
    "sample",
]

# These import torch, which takes seconds that `--help` should not wait for.
_DEFERRED = {
    "AsyncEngine": ".api.async_engine",
    "Engine": ".api.engine",
    "LLM": ".api.llm",
    "LoRARequest": ".lora.registry",
    "apply_penalties": ".api.standalone",
    "sample": ".api.standalone",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with paused_collector():
            return getattr(import_module(_DEFERRED[name], __name__), name)
