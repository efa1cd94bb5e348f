"""A small LLM inference engine.

The names listed here and in `microengine.ray` are public. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import EngineConfig
from .errors import ContextLengthError, InvalidInputError, ModelLoadError
from .outputs import CompletionOutput, EngineStats, RequestOutput, TokenLogprob, ToolCall
from .sampling.params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from .engine.adapters import LoRARequest
    from .engine.async_engine import AsyncEngine
    from .engine.engine import Engine
    from .engine.llm import LLM
    from .sampling.standalone import apply_penalties, sample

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
    "AsyncEngine": ".engine.async_engine",
    "Engine": ".engine.engine",
    "LLM": ".engine.llm",
    "LoRARequest": ".engine.adapters",
    "apply_penalties": ".sampling.standalone",
    "sample": ".sampling.standalone",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_DEFERRED[name], __name__), name)
