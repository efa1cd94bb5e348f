"""Runs a text through a model outside the scheduler, on several schedules."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..core.batch import AttentionState, Batch, InputFormat, make_host_batch, upload_batch
from ..core.sampling.sampler import Sampler
from ..core.scheduler.plan import Plan, Span
from ..core.scheduler.sequence import Sequence
from ..core.worker.batch_builder import dummy_sequence
from ..core.worker.kv_cache import KVCache
from ..core.worker.runner import ModelRunner, Placement
from ..models.model import Model

LENGTH = 600  # of the text, which spans more than one of attention's segments
SHORT_LENGTH = 24
FULL_BATCH = 256  # sequences
_NUM_COMPARED = 6  # the last positions, whose logits are compared
_TEXT_IDS = 100  # any vocabulary has this many


class Setting(NamedTuple):
    """What a trial needs beside the model."""

    placement: Placement
    block_size: int
    batch_size: int = FULL_BATCH
    length: int = LENGTH


class Trial:
    """A text, and a cache for two copies of it."""

    def __init__(self, model: Model, setting: Setting) -> None:
        length = setting.length
        self.runner, (alone, text) = scratch_runner(model, setting, [random_text(length)] * 2)
        other = dummy_sequence(length, self.runner.cache)
        decode = Span(other, start=0, end=1, length=1)

        first = length - _NUM_COMPARED
        self.whole = [Span(alone, 0, length, length + 1, scored=range(first, length))]
        # Positions past `length` count as drafts. The compared text goes last, so its rows move.
        self.in_steps = [
            [Span(other, 0, 5, 9), Span(text, 0, length // 4 + 1, length)],
            [decode, Span(text, length // 4 + 1, first + 1, first + 1)],
            [decode, Span(text, first + 1, first + 4, first + 2)],
            [*[decode] * (setting.batch_size - 1), Span(text, first + 4, first + 5, first + 5)],
            [Span(text, first + 5, first + 6, first + 6)],
        ]

    def share_that_differs(self, whole: Tensor | None = None) -> float:
        """Returns the share of the text's last logits that change with its schedule.

        It is prefilled whole and alone, unless `whole` gives those logits. It is then prefilled in
        chunks beside other sequences, with drafts, decoding in a full batch, and decoding alone.
        """
        if whole is None:
            whole = logits_of(self.runner, self.whole)
        rows = []
        for plan in self.in_steps:
            logits = logits_of(self.runner, plan)
            rows.append(logits[len(logits) - len(plan[-1].sampled_positions) :])
        return (torch.cat(rows) != whole).double().mean().item()


def random_text(length: int) -> list[int]:
    return random.Random(0).choices(range(_TEXT_IDS), k=length)


def logits_of(runner: ModelRunner, plan: Plan[Sequence]) -> Tensor:
    return runner.forward(runner.build_batch(plan)).to("cpu", torch.float32, copy=True)


def scratch_runner(
    model: Model, setting: Setting, texts: list[list[int]]
) -> tuple[ModelRunner, list[Sequence]]:
    """Returns a runner whose cache holds these texts and no more, and a sequence for each."""
    num_blocks = len(texts) * math.ceil(max(map(len, texts)) / setting.block_size)
    cache = KVCache([model], num_blocks, setting.block_size, num_state_slots=len(texts))
    sequences = [Sequence(token_ids, max_length=len(token_ids) + 1) for token_ids in texts]
    for slot, sequence in enumerate(sequences):
        sequence.state_slot = slot
        sequence.blocks = list(range(slot, num_blocks, len(texts)))
    unused = Sampler(1, None, setting.placement.device, offload=False)
    return ModelRunner(model, cache, unused, setting.placement), sequences


def build_batch(
    plan: Plan[Sequence],
    block_size: int,
    device: torch.device,
    extras: Mapping[str, numpy.ndarray] | None = None,
) -> Batch:
    """Builds one batch of plain text with no runner, to check or time single ops."""
    width = max(len(span.sequence.blocks) for span in plan)
    block_tables = numpy.zeros((len(plan), width), numpy.int32)
    for row, span in zip(block_tables, plan, strict=True):
        row[: len(span.sequence.blocks)] = span.sequence.blocks
    host = make_host_batch(plan, AttentionState.of(plan), block_tables, block_size, InputFormat())
    return upload_batch(host, device, extras)
