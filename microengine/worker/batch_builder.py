"""Builds each step's batch from its plan, padded if a graph will replay it."""

import math
from collections.abc import Mapping

import numpy
import torch

from ..batch import AttentionState, Batch, InputFormat, make_host_batch, upload_batch
from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from .block_tables import BlockTables
from .kv_cache import KVCache


class BatchBuilder:
    """Builds batches for one model and its cache."""

    def __init__(self, cache: KVCache, input_format: InputFormat, device: torch.device) -> None:
        self._block_size = cache.block_size
        self._input_format = input_format
        self._device = device
        self._block_tables = BlockTables()
        self._filler = dummy_sequence(2, cache)

    def build(
        self,
        plan: Plan[Sequence],
        state: AttentionState,
        padded_size: int = 0,
        extras: Mapping[str, numpy.ndarray] | None = None,
    ) -> Batch:
        """With `padded_size`, the batch has that many tokens, sequences and output rows."""
        if padded_size:
            plan = self._padded(plan, padded_size)
        host = make_host_batch(
            plan,
            state,
            self._block_tables.of(plan),
            self._block_size,
            self._input_format,
            min_output_rows=padded_size,
        )
        return upload_batch(host, self._device, extras)

    def _padded(self, plan: Plan[Sequence], size: int) -> Plan[Sequence]:
        """Adds sequences of one token, and then empty ones if drafts left too few sequences."""
        missing_tokens = size - sum(span.end - span.start for span in plan)
        num_empty = size - len(plan) - missing_tokens
        one_token = Span(self._filler, start=0, end=1, length=2)
        empty = Span(self._filler, start=0, end=0, length=2)
        return [*plan, *[one_token] * missing_tokens, *[empty] * num_empty]


def dummy_sequence(length: int, cache: KVCache) -> Sequence:
    """Returns a sequence that touches only the cache's spare block and spare state slot."""
    sequence = Sequence([0] * length, max_length=length + 1)
    sequence.blocks = [cache.spare_block] * math.ceil(length / cache.block_size)
    sequence.state_slot = cache.spare_state_slot
    return sequence


def build_batch(
    plan: Plan[Sequence],
    block_size: int,
    device: torch.device,
    extras: Mapping[str, numpy.ndarray] | None = None,
) -> Batch:
    """Builds one batch of plain text with no worker, to check or time single ops."""
    width = max(len(span.sequence.blocks) for span in plan)
    block_tables = numpy.zeros((len(plan), width), numpy.int32)
    for row, span in zip(block_tables, plan, strict=True):
        row[: len(span.sequence.blocks)] = span.sequence.blocks
    host = make_host_batch(plan, AttentionState.of(plan), block_tables, block_size, InputFormat())
    return upload_batch(host, device, extras)
