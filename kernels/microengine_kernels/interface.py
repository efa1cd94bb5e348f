"""The interface that a model is written against."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class PagedAttention(Protocol):
    """Where a batch's sequences lie in the KV cache. All tensors are int32."""

    @property
    def query_start_loc(self) -> Tensor: ...  # [seqs + 1]
    @property
    def seq_lens(self) -> Tensor: ...  # [seqs]
    @property
    def block_tables(self) -> Tensor: ...  # [seqs, blocks]
    @property
    def slot_mapping(self) -> Tensor: ...  # [tokens]
    @property
    def query_start_loc_cpu(self) -> Tensor: ...
    @property
    def seq_lens_cpu(self) -> Tensor: ...
    @property
    def one_token_each(self) -> bool: ...
    @property
    def short_queries(self) -> bool: ...  # one token each, or one and its drafts


class Batch(Protocol):
    """The tokens of several sequences, end to end. All tensors are int32."""

    @property
    def token_ids(self) -> Tensor: ...  # [tokens]
    @property
    def positions(self) -> Tensor: ...  # [tokens]
    @property
    def output_rows(self) -> Tensor: ...  # [outputs], the tokens whose logits are wanted
    @property
    def media_rows(self) -> Tensor: ...  # the tokens whose embedding is given
    @property
    def media(self) -> Tensor: ...  # float32 [those tokens, hidden]
    @property
    def attention(self) -> PagedAttention: ...


class Norm(NamedTuple):
    """An RMS norm, with a float32 weight on the backend's device."""

    weight: Tensor
    eps: float


# Each backend has its own types for these, and a model only passes them along.
Activation = Any
Matrix = Any
LayerCache = Any

Total = Callable[[Tensor], Tensor]  # sums a tensor over the ranks of a split model

# Takes queries, keys and values side by side and already rotated; the cache; head size; window; softcap.
Attender = Callable[[Tensor, LayerCache, int, int | None, float | None], Tensor]


class Ops(Protocol):
    """The ops of one forward pass over one batch. An activation has a row for each token, or for each output."""

    def embed(self, table: Matrix) -> Activation:
        """The table's row for each token, or its medium's."""

    def rotary(self, frequencies: Tensor, scale: float) -> Activation:
        """The cosines and sines of each token's position."""

    def linear(
        self,
        x: Activation,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        add_to: Activation | None = None,
    ) -> Activation:
        """`add_to + norm(x) @ matrix.T`, which may reuse the memory of `add_to`."""

    def attention(
        self,
        qkv: Activation,
        rotary: Activation,
        cache: LayerCache,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Activation:
        """Rotates queries and keys, writes keys and values to the cache, and attends over it. Consumes `qkv`."""

    def select_outputs(self, x: Activation) -> Activation:
        """Only the rows whose logits are wanted."""

    def reduce(self, x: Activation, total: Total, add_to: Activation | None = None) -> Activation:
        """`add_to + total(x)`, which may reuse the memory of either."""


class Backend(Protocol):
    """Owns the layout of weights and cache on one device."""

    name: str
    device: torch.device
    int8: bool  # whether `pack` quantises

    def pack(
        self, weights: Sequence[Tensor], bias: Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        """Joins `[outputs, inputs]` host tensors into one matrix. A gated pair computes `silu(first) * second`."""

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The 16-bit type of the KV cache that goes with such weights."""

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> LayerCache:
        """One layer's keys and values, in float32 or the 16-bit type. float16 saturates."""

    def attender(self, batch: Batch) -> Attender:
        """Attention on plain tensors, for a model that is not written against `Ops`."""

    def compile(self, forward: Callable[[Ops], Activation]) -> Callable[[Batch], Tensor]:
        """Makes `forward` callable on batches. The result is valid until the next call.

        `forward` may be run only once and replayed, so it must issue the same ops every time.
        """
