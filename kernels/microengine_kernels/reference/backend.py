"""The model's ops in plain torch: right on any device, and the oracle for the kernels."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .. import cuda
from ..cuda import launching_on
from ..formats import Weight
from ..interface import AllReduce, Attender, Batch, Loras, Ops, Projection, pages_of
from ..settings import (
    LEAST_SCORE,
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
from .arithmetic import gated, join_halves, rms_norm, rotate, unit_rms
from .attention import SequenceGroup, attend_group, group_sequences, read_cache, write_cache
from .delta_net import DeltaNetStep
from .experts import route, run_experts
from .history import History
from .indexer import store_index_keys, unchosen_keys
from .loras import ReferenceLoras
from .matrices import RowMatrix

# One thread makes torch's first call of MKL's vector maths. When several make it at once, about
# one process in 100 gets errors of 1e-4.
torch.ones(1, device="cpu").cos()


def _add(add_to: Tensor | None, x: Tensor) -> Tensor:
    return x if add_to is None else add_to.float() + x


def _rows_of(table: Sequence[RowMatrix], indices: Tensor) -> Tensor:
    (whole,) = table
    return whole.select(indices)._replace(dtype=torch.float32).weight.float()


def side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class ReferenceOps:
    """Implements `Ops` in torch, for one batch.

    Matmuls run in the weights' type and all else in float32. A bare product, such as the logits,
    stays in the weights' type.
    """

    def __init__(self, batch: Batch, most_drafts: int = 0, loras: Loras | None = None) -> None:
        """`most_drafts` bounds the drafts of one sequence in any earlier batch."""
        self._batch = batch
        self._most_drafts = most_drafts
        self._loras = loras
        self.lora_slots = None  # for each row: the tokens at first, and later the outputs
        if loras:
            paging = batch.attention
            self.lora_slots = paging.lora_slots.index_select(0, paging.seq_indices)

    @functools.cached_property
    def _groups(self) -> list[SequenceGroup]:
        return list(group_sequences(self._batch.attention))

    def embed(self, table: list[RowMatrix]) -> Tensor:
        return self.with_own_embeddings(_rows_of(table, self._batch.token_ids), table)

    def with_own_embeddings(self, x: Tensor, table: list[RowMatrix]) -> Tensor:
        """Replaces the rows of the tokens that their adapters have trained."""
        for slot, own in self._loras.embeddings_of(table).items() if self._loras else ():
            paging = self._batch.attention
            places = own.places.index_select(0, self._batch.token_ids)
            is_own = (paging.lora_slots.index_select(0, paging.seq_indices) == slot) & (places >= 0)
            x = torch.where(is_own[:, None], _rows_of(own.rows, places.clamp(min=0)), x)
        return x

    def place_media(self, x: Tensor, part: int) -> Tensor:
        if self._batch.media_rows.shape[0] == 0:
            return x
        rows = self._batch.media_rows.long()
        media = self._batch.media.split(x.shape[1], dim=1)[part]
        if part == 0:
            return x.index_copy_(0, rows, media)
        return x.index_add_(0, rows, media)

    def rotary(self, frequencies: Tensor, scale: float, axes: Tensor | None = None) -> Tensor:
        if axes is None:
            positions = self._batch.positions[:, None].float()
        else:
            positions = self._batch.rope_positions.index_select(0, axes).T
        angles = positions * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def linear(
        self,
        x: Tensor,
        matrix: list[RowMatrix],
        *,
        norm: Norm | None = None,
        add_to: Tensor | None = None,
        gate: Gate = SILU,
    ) -> Tensor:
        if norm is not None:
            x = rms_norm(x, norm)
        y = side_by_side([self._product(x, part) for part in matrix])
        if matrix[0].gated:
            y = join_halves(y, gate)
        return _add(add_to, y)

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None, groups: int = 1) -> Tensor:
        scaled = unit_rms(x.unflatten(1, (groups, -1)), norm.eps).flatten(1)
        return _add(add_to, scaled * norm.weight)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x.float() / cap).tanh() * cap

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        parts: Tensor = x.unflatten(1, (gates.shape[1], -1))
        return (parts * gates.float().sigmoid()[..., None]).flatten(1)

    def gated(self, gates: Tensor, ups: Tensor, gate: Gate) -> Tensor:
        return gated(gates, ups, gate)

    def columns(self, x: Tensor, first: int, width: int) -> Tensor:
        return x[:, first : first + width].clone(memory_format=torch.contiguous_format)

    def to_streams(
        self, x: Tensor, count: int, gates: Tensor | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        copies = x.float().repeat(1, count)
        return _add(add_to, copies if gates is None else 2 * self.sigmoid_gate(copies, gates))

    def mix_streams(self, x: Tensor, gates: Tensor, count: int) -> Tensor:
        streams: Tensor = self.sigmoid_gate(x, gates).unflatten(1, (count, -1))
        return streams.sum(1)

    def stream_scores(self, keys: Tensor, queries: Tensor, count: int) -> Tensor:
        products = (keys.float() * queries).unflatten(1, (count, -1))
        scores: Tensor = products.sum(-1) * products.shape[-1] ** -0.5
        return scores.abs().clamp(min=LEAST_SCORE).sqrt() * scores.sign()

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: Tensor,
        *,
        norms: HeadNorms | None = None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Tensor:
        queries = self._rotate_and_store(qkv, rotary, cache, norms, scoring)
        return self._attend(queries, cache, scoring)

    def shared_attention(
        self, queries: Tensor, rotary: Tensor, cache: Tensor, norm: Norm, scoring: Scoring
    ) -> Tensor:
        own = rotate(rms_norm(queries.unflatten(1, (-1, cache.shape[-1])), norm), rotary)
        # Rows that only pad the outputs repeat the first token's, with the same values.
        rows = self._batch.output_rows.long()
        everyones = own.new_zeros(len(self._batch.positions), *own.shape[1:])
        return self._attend(everyones.index_copy_(0, rows, own), cache, scoring)[rows]

    def indexed_attention(
        self,
        qkv: Tensor,
        index: Tensor,
        rotary: Tensor,
        cache: Tensor,
        index_cache: Tensor,
        norms: HeadNorms,
        indexer: Indexer,
    ) -> Tensor:
        cache = cache.unflatten(2, (2, -1, len(norms.query.weight)))
        queries = self._rotate_and_store(qkv, rotary, cache, norms, PLAIN_SCORING)
        by_head = index.float().unflatten(1, (-1, index_cache.shape[-1]))
        store_index_keys(by_head[:, -1], indexer, index_cache, self._batch)
        index_queries = rotate(rms_norm(by_head[:, :-1], indexer.query_norm), rotary)
        positions = self._batch.positions

        def unchosen(group: SequenceGroup) -> Tensor:
            tables = self._batch.attention.block_tables
            cached = read_cache(group, positions, index_cache, tables, window=None)
            return unchosen_keys(index_queries[group.rows], positions[group.rows], cached, indexer)

        return self._attend(queries, cache, PLAIN_SCORING, unchosen)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary: Tensor,
        cache: Tensor,
        norm: Norm,
        scale: float,
    ) -> Tensor:
        paging = self._batch.attention
        value_dim = len(norm.weight)
        widths = [value_dim, rotary.shape[1]]
        values, turning = latents.float()[:, None].split(widths, dim=-1)
        entries = torch.cat([rms_norm(values, norm), rotate(turning, rotary)], dim=-1)
        write_cache(cache, paging.slot_mapping, entries[:, 0])
        still, turning = queries.float().unflatten(1, (-1, sum(widths))).split(widths, dim=-1)
        queries = torch.cat([still, rotate(turning, rotary)], dim=-1)

        positions = self._batch.positions
        scoring = Scoring(scale=scale)
        attended: Tensor = still.new_empty(still.shape)
        for group in self._groups:
            keys = read_cache(group, positions, cache, paging.block_tables, None)[:, :, None]
            values = keys[..., :value_dim]
            attended[group.rows] = attend_group(group, queries, positions, keys, values, scoring)
        return attended.flatten(1)

    def linear_by_head(self, x: Tensor, matrices: RowMatrix) -> Tensor:
        by_head = x.unflatten(1, (len(matrices.stored), -1)).transpose(0, 1)
        return matrices.multiply(by_head).transpose(0, 1).flatten(1)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        gate_up: RowMatrix,
        down: RowMatrix,
        *,
        norm: Norm | None,
        add_to: Tensor | None = None,
        gate: Gate = SILU,
    ) -> Tensor:
        chosen, weights = route(logits, routing)
        entries = torch.zeros_like(chosen)
        if self.lora_slots is not None:
            entries = self.lora_slots[:, None] * len(down.stored) + chosen
        x = x.float() if norm is None else rms_norm(x, norm)
        outputs = run_experts(x, chosen, entries, gate_up, down, gate, self._expert_products)
        return _add(add_to, (outputs * weights[..., None]).sum(1))

    def delta_net(self, x: Tensor, layer: DeltaNet, states: Tensor) -> Tensor:
        return DeltaNetStep(layer, states, self._batch).run(x, self._most_drafts)

    def convolve(
        self, x: Tensor, layer: Convolution, states: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        return _add(add_to, History(states, self._batch).convolve(x.float(), layer))

    def host_rows(self, width: int, look_up: Callable[[Batch], Tensor]) -> Tensor:
        return look_up(self._batch).to(self._batch.token_ids.device)

    def load_rows(self, cache: Tensor) -> Tensor:
        return cache.flatten(0, 1).index_select(0, self._batch.attention.slot_mapping)

    def store_rows(self, x: Tensor, cache: Tensor, *, in_next_slots: bool = False) -> None:
        batch = self._batch
        slots = batch.next_slots if in_next_slots else batch.attention.slot_mapping
        cache.flatten(0, 1)[slots.long()] = x.float()  # -1 lands in the spare block

    def select_outputs(self, x: Tensor) -> Tensor:
        if self.lora_slots is not None:
            paging = self._batch.attention
            seqs = paging.seq_indices.index_select(0, self._batch.output_rows)
            self.lora_slots = paging.lora_slots.index_select(0, seqs)
        return x.index_select(0, self._batch.output_rows)

    def reduce(self, x: Tensor, all_reduce: AllReduce, add_to: Tensor | None = None) -> Tensor:
        return _add(add_to, all_reduce(x))

    def _rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: Tensor, norms: HeadNorms | None, scoring: Scoring
    ) -> Tensor:
        """Writes the keys and values to the cache, and returns the queries by head."""
        kv_heads, head_dim = cache.shape[-2:]
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        all_heads = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys, values = all_heads.split([heads, kv_heads, kv_heads], dim=1)

        if norms is not None:
            first_dim = 1 if norms.across_heads else 2
            queries = rms_norm(queries.flatten(first_dim), norms.query).view_as(queries)
            keys = rms_norm(keys.flatten(first_dim), norms.key).view_as(keys)
            if norms.values:
                values = unit_rms(values, norms.key.eps)
        positions = self._batch.positions
        queries = rotate(queries, rotary)
        beta, period = scoring.query_scaling
        if beta:
            queries = queries * (1 + beta * (1 + positions // period).log())[:, None, None]
        pages = pages_of(self._batch.attention, scoring.window)
        write_cache(cache, pages.slot_mapping, torch.stack([rotate(keys, rotary), values], dim=1))
        return queries

    def _attend(
        self,
        queries: Tensor,
        cache: Tensor,
        scoring: Scoring,
        unchosen: Callable[[SequenceGroup], Tensor | None] = lambda _: None,
    ) -> Tensor:
        positions = self._batch.positions
        tables = pages_of(self._batch.attention, scoring.window).block_tables
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            keys, values = read_cache(group, positions, cache, tables, scoring.window).unbind(2)
            attended[group.rows] = attend_group(
                group, queries, positions, keys, values, scoring, unchosen(group)
            )
        return attended.flatten(1)

    def _expert_products(
        self, x: Tensor, stack: RowMatrix, experts: Tensor, entries: Tensor
    ) -> Tensor:
        """Multiplies each of `[tiles, rows, inputs]` by its expert's matrix."""
        products = stack.select(experts).multiply(x)
        if self._loras and (loras := self._loras.of(stack)):
            count = len(stack.stored)
            slots = set(self._batch.attention.lora_slots_cpu.tolist())
            used = [slot * count + expert for slot in slots for expert in range(count)]
            changed = loras.add_terms(
                products.flatten(0, 1), x.flatten(0, 1), entries.flatten(), used
            )
            products = changed.view(products.shape)
        return products

    def _product(self, x: Tensor, part: RowMatrix) -> Tensor:
        products = part.multiply(x)
        if self._loras and (loras := self._loras.of(part)):
            used = set(self._batch.attention.lora_slots_cpu.tolist())
            products = loras.add_terms(products, x, self.lora_slots, used)
        return products


def no_rotation(tokens: int, head_dim: int, device: torch.device) -> Tensor:
    """Returns the rotary embedding that changes nothing: every cosine is 1 and every sine 0."""
    is_cosine = torch.arange(head_dim, device=device) < head_dim // 2
    return is_cosine.float().repeat(tokens, 1)


def attend_without_rotation(
    attention: Callable[..., Tensor], qkv: Tensor, cache: Tensor, head_dim: int, scoring: Scoring
) -> Tensor:
    """Runs an attention op on inputs that are already rotated. With the op bound, an `Attender`."""
    rotary = no_rotation(qkv.shape[0], head_dim, qkv.device)
    with launching_on(qkv.device):
        return attention(qkv, rotary, cache, scoring=scoring)


class ReferenceBackend:
    """Implements `Backend` in torch.

    A layer's cache is `[blocks, block_size, 2, kv_heads, head_dim]`, with keys before values.
    """

    name = "reference"
    exact = False  # torch's matmuls round differently for different shapes

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_reference: dict[str, str] = {}
        self._most_drafts = 0  # of one sequence, in any batch so far

    @property
    def arithmetic(self) -> str:
        is_cuda = self.device.type == "cuda"
        device = cuda.card_name(self.device) if is_cuda else self.device.type
        return f"{self.name} on {device}, torch {torch.__version__}, exact={self.exact}"

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> list[RowMatrix]:
        return RowMatrix.parts_of(weights, bias, gated, self.device)

    def pack_stack(self, projections: Iterable[Projection], *, gated: bool = False) -> RowMatrix:
        matrices = (RowMatrix.parts_of(*each, gated, self.device) for each in projections)
        return RowMatrix.stack([whole for (whole,) in matrices])

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float16

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor:
        shape = (blocks, block_size, 2, kv_heads, head_dim)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def attender(self, batch: Batch) -> Attender:
        return functools.partial(attend_without_rotation, self._ops(batch).attention)

    def new_loras(self) -> Loras:
        return ReferenceLoras()

    def compile(
        self, forward: Callable[[Ops], Tensor], loras: Loras | None = None
    ) -> Callable[[Batch], Tensor]:
        return functools.partial(self._run, forward, loras)

    def _run(self, forward: Callable[[Ops], Tensor], loras: Loras | None, batch: Batch) -> Tensor:
        result = forward(self._ops(batch, loras))
        num_drafts = batch.attention.seq_lens_cpu - batch.attention.known_lens_cpu
        self._most_drafts = max(self._most_drafts, int(num_drafts.max()))
        return result

    def _ops(self, batch: Batch, loras: Loras | None = None) -> Ops:
        return ReferenceOps(batch, self._most_drafts, loras)
