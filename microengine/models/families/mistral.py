"""Mistral, which is Llama with a sliding window."""

from typing import Any

from ..decoder import DecoderSpec
from .common import sliding_windows
from .llama_like import llama_like


def describe(config: Any) -> DecoderSpec:
    return llama_like(config, windows=sliding_windows(config))
