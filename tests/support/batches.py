"""Batches made by hand, for tests of single ops."""

import dataclasses

import torch

from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.diagnostics.trial import build_batch

CPU = torch.device("cpu")


def batch_of(spans, block_size=16):
    """`spans` holds (blocks, start, end). Token i of the batch has id i."""
    plan = []
    for blocks, start, end in spans:
        sequence = Sequence([0] * end, end + 1)
        sequence.blocks = blocks
        plan.append(Span(sequence, start, end, end))
    batch = build_batch(plan, block_size, CPU)
    return dataclasses.replace(
        batch, token_ids=torch.arange(len(batch.positions), dtype=torch.int32)
    )


def rows(count):
    return batch_of([(list(range(count // 16 + 1)), 0, count)])
