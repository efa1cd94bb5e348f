"""The interface that a model is written against."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .formats import Weight


class PagedAttention(Protocol):
    """Says where a batch's sequences lie in the KV cache. All tensors are int32."""

    @property
    def query_start_loc(self) -> Tensor:
        """`[seqs + 1]`: the row of each sequence's first token, and then the number of tokens."""

    @property
    def seq_lens(self) -> Tensor:
        """`[seqs]`: the length of each sequence, with its tokens in this batch."""

    @property
    def block_tables(self) -> Tensor:
        """`[seqs, blocks]`: the cache blocks of each sequence, in order."""

    @property
    def slot_mapping(self) -> Tensor:
        """`[tokens]`: the cache slot that takes each token's key and value."""

    @property
    def query_start_loc_cpu(self) -> Tensor:
        """`query_start_loc` on the host."""

    @property
    def seq_lens_cpu(self) -> Tensor:
        """`seq_lens` on the host."""

    @property
    def one_token_each(self) -> bool:
        """Whether every sequence has exactly one token in the batch."""

    @property
    def short_queries(self) -> bool:
        """Whether every sequence has one token in the batch, or one and its drafts."""


class Batch(Protocol):
    """Holds the tokens of several sequences, end to end. All tensors but `media` are int32."""

    @property
    def token_ids(self) -> Tensor:
        """`[tokens]`: the id of each token."""

    @property
    def positions(self) -> Tensor:
        """`[tokens]`: the position of each token in its sequence."""

    @property
    def output_rows(self) -> Tensor:
        """`[outputs]`: the rows whose logits are wanted."""

    @property
    def media_rows(self) -> Tensor:
        """`[media tokens]`: the rows whose embedding is given, and not looked up."""

    @property
    def media(self) -> Tensor:
        """float32 `[media tokens, hidden]`: the embeddings of `media_rows`."""

    @property
    def attention(self) -> PagedAttention:
        """Where the sequences lie in the KV cache."""


class Norm(NamedTuple):
    """An RMS norm, with a float32 weight on the backend's device."""

    weight: Tensor
    eps: float


# Each backend has its own types for these, and a model only passes them along.
Activation = Any
Matrix = Any
LayerCache = Any

# Sums a tensor over the ranks of a split model.
AllReduce = Callable[[Tensor], Tensor]

# Attention on plain tensors, called as `attender(qkv, cache, head_dim, window, softcap)`.
# `qkv` holds the queries, keys and values side by side, already rotated.
Attender = Callable[[Tensor, LayerCache, int, int | None, float | None], Tensor]


class Ops(Protocol):
    """The ops of one forward pass over one batch.

    An activation has a row for each token or, after `select_outputs`, for each output.
    """

    def embed(self, table: Matrix) -> Activation:
        """Returns the table's row for each token, or the given embedding for a media token."""

    def rotary(self, frequencies: Tensor, scale: float) -> Activation:
        """Returns the cosines and sines of each token's position."""

    def linear(
        self,
        x: Activation,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        add_to: Activation | None = None,
    ) -> Activation:
        """Returns `add_to + norm(x) @ matrix.T`. It may reuse the memory of `add_to`."""

    def attention(
        self,
        qkv: Activation,
        rotary: Activation,
        cache: LayerCache,
        *,
        qk_norm: tuple[Norm, Norm] | None = None,
        window: int | None = None,
    ) -> Activation:
        """Rotates queries and keys, writes keys and values to the cache, and attends over it.

        It may overwrite `qkv`.
        """

    def select_outputs(self, x: Activation) -> Activation:
        """Returns only the rows whose logits are wanted."""

    def reduce(
        self, x: Activation, all_reduce: AllReduce, add_to: Activation | None = None
    ) -> Activation:
        """Returns `add_to + all_reduce(x)`. It may reuse the memory of `x` or of `add_to`."""


class Backend(Protocol):
    """Owns the layout of weights and cache on one device, and runs the ops there."""

    name: str
    device: torch.device
    exact: bool  # whether a row's result is the same, to the bit, in any batch

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        """Joins weights of one format, on the host, into one matrix that keeps that format.

        A gated matrix is made of two weights, and computes `silu(first) * second`.
        """

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """Returns the 16-bit type of the KV cache that goes with weights of this type."""

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> LayerCache:
        """Allocates one layer's keys and values, in float32 or the 16-bit type.

        Values that are too large for float16 saturate.
        """

    def attender(self, batch: Batch) -> Attender:
        """Returns attention on plain tensors, for a model that is not written against `Ops`."""

    def compile(self, forward: Callable[[Ops], Activation]) -> Callable[[Batch], Tensor]:
        """Makes `forward` callable on batches. A call's result is valid until the next call.

        `forward` may be run only once and replayed, so it must issue the same ops every time.
        """
