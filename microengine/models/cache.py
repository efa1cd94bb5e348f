"""The kinds of cache that a layer can declare. The worker counts and allocates them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from microengine_kernels import Backend
from microengine_kernels.formats import kv_token_bytes


# Specs compare by identity: equal layers get caches of their own, and one spec can be shared.
@dataclass(frozen=True, eq=False)
class PagedKV:
    """Keys and values for each token, in blocks whose layout belongs to `backend`."""

    backend: Backend
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int | None = None  # if so, it follows the batch's window tables when there are any

    @property
    def token_bytes(self) -> int:
        return kv_token_bytes(self.kv_heads, self.head_dim, self.dtype)


@dataclass(frozen=True, eq=False)
class PagedRows:
    """One vector for each token, as a `[blocks, block size, width]` tensor."""

    width: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class SequenceState:
    """State for each running sequence, as a `[slots, *shape]` tensor that `state_slots` indexes.

    It is not cleared for a new sequence. The last slot is spare: no sequence ever holds it.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def sequence_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


CacheSpec = PagedKV | PagedRows | SequenceState

# The memory that the worker has allocated for each spec.
Caches = Mapping[CacheSpec, Any]
