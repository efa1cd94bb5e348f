"""The interface that a model is written against."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .formats import Weight
from .loras import LoraTable
from .settings import (
    PLAIN_SCORING,
    SILU,
    Convolution,
    DeltaNet,
    Gate,
    HeadNorms,
    Indexer,
    Norm,
    Routing,
    Scoring,
)


class PagedAttention(Protocol):
    """Says where a batch's sequences lie in the KV cache. All tensors are int32."""

    @property
    def query_start_loc(self) -> Tensor:
        """`[seqs + 1]`: the row of each sequence's first token, and then the number of tokens."""

    @property
    def seq_lens(self) -> Tensor:
        """`[seqs]`: the length of each sequence, with its tokens in this batch."""

    @property
    def known_lens(self) -> Tensor:
        """`[seqs]`: the length of each sequence without its drafts."""

    @property
    def state_slots(self) -> Tensor:
        """`[seqs]`: each sequence's index into the recurrent state."""

    @property
    def lora_slots(self) -> Tensor:
        """`[seqs]`: the slot of each sequence's LoRA adapter, or 0 for the base model."""

    @property
    def seq_indices(self) -> Tensor:
        """`[tokens]`: the sequence that each token belongs to."""

    @property
    def block_tables(self) -> Tensor:
        """`[seqs, blocks]`: the cache blocks of each sequence, in order."""

    @property
    def slot_mapping(self) -> Tensor:
        """`[tokens]`: the cache slot that takes each token's key and value."""

    @property
    def window_block_tables(self) -> Tensor:
        """`block_tables` for the layers that have a window. It is empty if they use that one."""

    @property
    def window_slot_mapping(self) -> Tensor:
        """`slot_mapping` for the same layers, and empty in the same case."""

    @property
    def query_start_loc_cpu(self) -> Tensor:
        """`query_start_loc` on the host."""

    @property
    def seq_lens_cpu(self) -> Tensor:
        """`seq_lens` on the host."""

    @property
    def known_lens_cpu(self) -> Tensor:
        """`known_lens` on the host."""

    @property
    def lora_slots_cpu(self) -> Tensor:
        """`lora_slots` on the host."""

    @property
    def short_queries(self) -> bool:
        """Whether every sequence has one token in the batch, or one and its drafts."""


class Pages(NamedTuple):
    """Where one layer finds its keys, and where it writes new ones."""

    block_tables: Tensor
    slot_mapping: Tensor


def pages_of(paging: PagedAttention, window: int | None) -> Pages:
    if window and paging.window_slot_mapping.numel():
        return Pages(paging.window_block_tables, paging.window_slot_mapping)
    return Pages(paging.block_tables, paging.slot_mapping)


class Batch(Protocol):
    """Holds the tokens of several sequences, end to end. Tensors are int32 unless they say not."""

    @property
    def token_ids(self) -> Tensor:
        """`[tokens]`: the id of each token."""

    @property
    def positions(self) -> Tensor:
        """`[tokens]`: the position of each token in its sequence."""

    @property
    def rope_positions(self) -> Tensor:
        """float32 `[axes, tokens]`: each token's time, height and width, for M-RoPE."""

    @property
    def output_rows(self) -> Tensor:
        """`[outputs]`: the rows whose logits are wanted."""

    @property
    def next_slots(self) -> Tensor:
        """`[outputs]`, for an MTP head: the cache slot after each output's own, or -1 for none."""

    @property
    def media_rows(self) -> Tensor:
        """`[media tokens]`: the rows whose embedding is given, and not looked up."""

    @property
    def media(self) -> Tensor:
        """float32 `[media tokens, parts * hidden]`: the embeddings of `media_rows`, in parts."""

    @property
    def attention(self) -> PagedAttention:
        """Where the sequences lie in the KV cache."""


class Projection(NamedTuple):
    """The weights and the bias of one matrix, on the host."""

    weights: Sequence[Weight]
    bias: Tensor | None = None


# Each backend has its own types for these, and a model only passes them along.
Activation = Any
Matrix = Any
Stack = Any  # matrices of one shape, such as a layer's experts
LayerCache = Any
Loras = LoraTable[Any]  # a model's LoRA adapters

# Sums a tensor over the ranks of a split model.
AllReduce = Callable[[Tensor], Tensor]

# Attention on plain tensors, called as `attender(qkv, cache, head_dim, scoring)`.
# `qkv` holds the queries, keys and values side by side, already rotated.
Attender = Callable[[Tensor, LayerCache, int, Scoring], Tensor]


class Ops(Protocol):
    """The ops of one forward pass over one batch.

    An activation has a row for each token or, after `select_outputs`, for each output.
    """

    def embed(self, table: Matrix) -> Activation:
        """Returns the table's row for each token, or the row that its adapter has in its place."""

    def place_media(self, x: Activation, part: int) -> Activation:
        """Returns `x` with the media's rows replaced by their part 0, or added to by a later part.

        It may reuse the memory of `x`.
        """

    def rotary(self, frequencies: Tensor, scale: float, axes: Tensor | None = None) -> Activation:
        """Returns the cosines and sines of each token's position.

        For M-RoPE, int32 `axes` says which row of `rope_positions` each frequency follows.
        """

    def linear(
        self,
        x: Activation,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        add_to: Activation | None = None,
        gate: Gate = SILU,
    ) -> Activation:
        """Returns `add_to + norm(x) @ matrix.T`. It may reuse the memory of `add_to`.

        `gate` applies only to a gated matrix. If the pass was compiled with adapters, each row's
        adds its terms to the products, before the gate.
        """

    def norm(
        self, x: Activation, norm: Norm, add_to: Activation | None = None, groups: int = 1
    ) -> Activation:
        """Returns `add_to + norm(x)`. It may reuse the memory of `add_to`.

        Each of a row's equal `groups` is scaled by its own root mean square.
        """

    def scale(self, x: Activation, factor: float) -> Activation:
        """Returns `x * factor`. It may reuse the memory of `x`."""

    def soft_cap(self, x: Activation, cap: float) -> Activation:
        """Returns `cap * tanh(x / cap)`. It may reuse the memory of `x`."""

    def sigmoid_gate(self, x: Activation, gates: Activation) -> Activation:
        """Returns `x * sigmoid(gates)`, where each gate serves an equal part of a row.

        It may reuse the memory of `x`.
        """

    def gated(self, gates: Activation, ups: Activation, gate: Gate) -> Activation:
        """Joins two activations as a gated matrix joins its halves. It may overwrite `ups`."""

    def columns(self, x: Activation, first: int, width: int) -> Activation:
        """Returns a copy of some columns."""

    def to_streams(
        self,
        x: Activation,
        count: int,
        gates: Activation | None = None,
        add_to: Activation | None = None,
    ) -> Activation:
        """Returns `add_to` plus copies of `x` side by side, each times `2 * sigmoid` of its gate.

        It may reuse the memory of `add_to`.
        """

    def mix_streams(self, x: Activation, gates: Activation, count: int) -> Activation:
        """Cuts each row of `x * sigmoid(gates)` into equal parts, and returns their sum."""

    def stream_scores(self, keys: Activation, queries: Activation, count: int) -> Activation:
        """Returns a score for each equal part of a row.

        It is the signed square root of the two parts' product, over the root of their width.
        """

    def attention(
        self,
        qkv: Activation,
        rotary: Activation,
        cache: LayerCache,
        *,
        norms: HeadNorms | None = None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Activation:
        """Rotates queries and keys, writes keys and values to the cache, and attends over it.

        If `rotary` is narrower than a head, only the head's start turns. It may overwrite `qkv`.
        """

    def shared_attention(
        self,
        queries: Activation,
        rotary: Activation,
        cache: LayerCache,
        norm: Norm,
        scoring: Scoring,
    ) -> Activation:
        """Attends from the outputs' rows to a cache that an earlier layer has filled.

        Each head of `queries` takes `norm`, and is rotated. It may overwrite them.
        """

    def indexed_attention(
        self,
        qkv: Activation,
        index: Activation,
        rotary: Activation,
        cache: Tensor,
        index_cache: Tensor,
        norms: HeadNorms,
        indexer: Indexer,
    ) -> Activation:
        """Does what `attention` does, over the keys that the indexer chooses from `index`.

        Both caches are `[blocks, block size, width]`. A row of the first is a token's keys, and
        then its values. It may overwrite its inputs.
        """

    def latent_attention(
        self,
        queries: Activation,
        latents: Activation,
        rotary: Activation,
        cache: Tensor,
        norm: Norm,
        scale: float,
    ) -> Activation:
        """Attends from every head of `queries` to one cached latent for each token.

        The start of a latent takes `norm`, and is also the value. Its end is rotated, as is that of
        each query. `cache` is `[blocks, block size, width]`. It may overwrite its inputs.
        """

    def linear_by_head(self, x: Activation, matrices: Stack) -> Activation:
        """Cuts each row into one part for each matrix, and returns their products side by side."""

    def experts(
        self,
        x: Activation,
        logits: Activation,
        routing: Routing,
        gate_up: Stack,
        down: Stack,
        *,
        norm: Norm | None,
        add_to: Activation | None = None,
        gate: Gate = SILU,
    ) -> Activation:
        """Returns `add_to` plus the weighted sum of the chosen experts' MLPs of `norm(x)`.

        If `gate_up` is not gated, each of its products is its own gate. It may reuse the memory of
        `add_to`, and overwrite `logits`.
        """

    def delta_net(self, x: Activation, layer: DeltaNet, states: Tensor) -> Activation:
        """Runs the convolution, the gated delta rule and the gated norm.

        `states` is `[state slots, layer.state_size]`. A sequence at position 0 ignores its state.
        """

    def convolve(
        self, x: Activation, layer: Convolution, states: Tensor, add_to: Activation | None = None
    ) -> Activation:
        """Returns `add_to` plus the convolution. It may reuse the memory of `add_to`.

        `states` is float32 `[state slots, layer.history_length, width]`.
        """

    def host_rows(self, width: int, look_up: Callable[[Batch], Tensor]) -> Activation:
        """Returns the float32 rows that the host finds for a batch. No graph can replay it."""

    def load_rows(self, cache: Tensor) -> Activation:
        """Returns each token's row of a float32 `[blocks, block size, width]` cache."""

    def store_rows(self, x: Activation, cache: Tensor, *, in_next_slots: bool = False) -> None:
        """Writes each token's row to such a cache, or each output's row to its `next_slots`."""

    def select_outputs(self, x: Activation) -> Activation:
        """Returns only the rows whose logits are wanted. Every later `linear` takes such rows."""

    def reduce(
        self, x: Activation, all_reduce: AllReduce, add_to: Activation | None = None
    ) -> Activation:
        """Returns `add_to + all_reduce(x)`. It may reuse the memory of `x` or of `add_to`."""


class Backend(Protocol):
    """Owns the layout of weights and cache on one device, and runs the ops there."""

    name: str
    device: torch.device
    exact: bool  # whether a row's result is the same, to the bit, in any batch
    on_reference: dict[str, str]  # the ops whose kernels have failed their check, and why

    @property
    def arithmetic(self) -> str:
        """A name that is equal wherever the same inputs give the same bits."""

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        """Joins weights on the host into one matrix, in which each keeps its format.

        A gated matrix is made of two weights, whose products a `Gate` joins.
        """

    def pack_stack(self, projections: Iterable[Projection], *, gated: bool = False) -> Stack:
        """Packs matrices of one shape and format. It takes them one at a time."""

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

    def new_loras(self) -> Loras:
        """Returns an empty table of LoRA adapters, for matrices that this backend has packed."""

    def compile(
        self, forward: Callable[[Ops], Activation], loras: Loras | None = None
    ) -> Callable[[Batch], Tensor]:
        """Makes `forward` callable on batches. A call's result is valid until the next call.

        `forward` may be run only once and replayed, so it must issue the same ops every time.
        Without `loras`, the batches' `lora_slots` are ignored.
        """
