"""Builds each step's batch from its plan, padded if a graph will replay it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy
import torch

from ...models.model import Model
from ..batch import AttentionState, Batch, make_host_batch, upload_batch
from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from .block_tables import BlockTables
from .kv_cache import KVCache

MAX_PADDING_TOKENS = 128


class Padding(NamedTuple):
    """The sizes that a batch is padded to."""

    tokens: int
    seqs: int
    outputs: int


class BatchBuilder:
    """Builds batches for one model and its cache."""

    def __init__(self, cache: KVCache, model: Model, device: torch.device) -> None:
        self._cache = cache
        self._input_format = model.input_format
        self._device = device
        self._block_tables = BlockTables()
        self._window_tables = None
        if cache.windowed.intersection(model.cache_specs):
            self._window_tables = BlockTables(for_windows=True)
        self._filler = dummy_sequence(MAX_PADDING_TOKENS + model.input_format.input_shift, cache)

    def build(
        self,
        plan: Plan[Sequence],
        state: AttentionState,
        padding: Padding | None = None,
        extras: Mapping[str, numpy.ndarray] | None = None,
    ) -> Batch:
        if padding is None:
            return self._build(plan, state, 0, extras)
        padded = _padded(plan, state, padding, self._filler, self._input_format.input_shift)
        return self._build(padded, state, padding.outputs, extras)

    def build_dummy(self, state: AttentionState, padding: Padding, context: int) -> Batch:
        """Returns a batch of nothing but padding, whose block table is as wide as any can be."""
        shift = self._input_format.input_shift
        filler = dummy_sequence(
            max(context, padding.tokens + shift, len(self._filler.token_ids)), self._cache
        )
        return self._build(_padded([], state, padding, filler, shift), state, padding.outputs, None)

    def _build(
        self,
        plan: Plan[Sequence],
        state: AttentionState,
        min_output_rows: int,
        extras: Mapping[str, numpy.ndarray] | None,
    ) -> Batch:
        host = make_host_batch(
            plan,
            state,
            self._block_tables.of(plan),
            self._cache.block_size,
            self._input_format,
            min_output_rows,
            self._window_tables.of(plan) if self._window_tables else None,
        )
        return upload_batch(host, self._device, extras)


def _padded(
    plan: Plan[Sequence], state: AttentionState, padding: Padding, filler: Sequence, shift: int
) -> Plan[Sequence]:
    """Adds spans of `filler` for the tokens that are missing, and empty ones for the sequences."""
    missing = padding.tokens - sum([span.end - span.start for span in plan])
    if state.short_queries:
        fillers = [_unsampled(filler, shift, 1)] * missing
    else:
        fillers = [_unsampled(filler, shift, missing)]
    num_empty = padding.seqs - len(plan) - len(fillers)
    return [*plan, *fillers, *[_unsampled(filler, shift, 0)] * num_empty]


def _unsampled(sequence: Sequence, start: int, num_tokens: int) -> Span[Sequence]:
    return Span(sequence, start, end=start + num_tokens, length=start + num_tokens + 1)


def dummy_sequence(length: int, cache: KVCache) -> Sequence:
    """Returns a sequence that touches only the cache's spare block and spare state slot."""
    sequence = Sequence([0] * length, max_length=length + 1)
    sequence.blocks = [cache.spare_block] * math.ceil(length / cache.block_size)
    sequence.window_blocks = [cache.spare_window_block] * len(sequence.blocks)
    sequence.state_slot = cache.spare_state_slot
    return sequence
