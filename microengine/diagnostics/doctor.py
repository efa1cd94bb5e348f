"""The checks of `microengine doctor`. They need no model's files."""

import math
from collections import abc
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import Qwen3Config

from microengine_kernels import Backend, select_backend

from ..core.sampling.sampler import Sampler
from ..core.worker.runner import Placement
from ..models.collectives import Collectives
from ..models.decoder import Decoder
from ..models.families import qwen3
from ..weights.loader import Loader
from ..weights.precision import Precision
from ..weights.shard import Shard
from ..weights.source import Source
from . import exactness
from .self_check import Finding, check_model_ops, check_sampler

_VOCAB_SIZE = 1000
_BLOCK_SIZE = 16


def _check_ops(placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    return check_model_ops(select_backend(placement.device, placement.cpu_kernels), dtype)


def _check_exactness(placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    """Compares a request alone with itself in a batch, on a backend that promises the same bits."""
    backend = select_backend(placement.device, placement.cpu_kernels)
    if not backend.exact:
        return
    model = _random_decoder(backend, Precision(dtype, float32_cache=dtype == torch.float32))
    sampler = Sampler(_VOCAB_SIZE, placement.cpu_kernels, placement.device, placement.offload)
    share = exactness.share_that_differs(
        model, sampler, placement, _BLOCK_SIZE, exactness.FULL_BATCH
    )
    yield Finding("a request, alone and batched", share, 0)


CHECKS = (_check_ops, check_sampler, _check_exactness)


def _random_decoder(backend: Backend, precision: Precision) -> Decoder:
    """Returns a small model with seeded weights and Qwen3's heads, for a check with no files."""
    config = Qwen3Config(
        vocab_size=_VOCAB_SIZE,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
    )
    loader = Loader(_RandomSource(), precision, backend, Shard())
    return Decoder(qwen3.describe(config), loader, Collectives())


class _RandomSource(Source):
    """A checkpoint that has every tensor, with values that keep activations near 1."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def check(self, name: str, shape: abc.Sequence[int]) -> None:
        """Any name and any shape will do."""

    def bytes_in_memory(self, precision: Precision) -> int:
        return 0  # nothing is stored

    def read(self, name: str, shape: abc.Sequence[int]) -> Tensor:
        noise = torch.randn(*shape, generator=self._generator) / math.sqrt(shape[-1])
        return 1 + noise if len(shape) == 1 else noise
