"""Records steps at a few sizes, and replays them on padded batches.

A replay is one launch where a step would take hundreds, which is most of a short step's time.
"""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from microengine_kernels import cuda
from microengine_kernels.cuda import Work

from ..core.batch import AttentionState, Batch
from ..core.scheduler.cost import Shape
from ..core.scheduler.plan import MAX_EXTRA_ROWS, Plan, Span
from ..core.scheduler.sequence import Sequence
from ..core.worker.batch_builder import MAX_PADDING_TOKENS, BatchBuilder, Padding
from ..models.model import Forward

_DECODE_TOKENS = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))
_MIXED_TOKENS = (16, 32, 64, 96, 128, 192, 256, 320, *range(384, 2049, MAX_PADDING_TOKENS))
_FEW_OUTPUTS = 16  # so that a lone prompt does not pay for a full batch's logits
# A large model's longer steps outlast their launches, so padding them would only cost time.
_LARGE_MODEL_BYTES = 4 << 30
_MOST_MIXED_TOKENS_IF_LARGE = 512

# The kernels treat all the states that have prompts alike, so one set of graphs serves them.
_MIXED = AttentionState.CHUNKED_PREFILL


class GraphLimits(NamedTuple):
    """Which steps get graphs."""

    context: int  # the most tokens of one sequence
    max_num_seqs: int
    budget: int  # the most tokens of a step
    weight_bytes: int
    verifies_drafts: bool


class _Graph(NamedTuple):
    inputs: dict[str, Tensor]  # the tensors of the batch that it was recorded on
    replay: Work


class Graphs:
    """The recorded steps of one model on one cache."""

    def __init__(
        self,
        forward: Forward,
        builder: BatchBuilder,
        *,
        limits: GraphLimits,
        record: Callable[[Work], Work],
    ) -> None:
        self._paddings = _paddings(limits)
        keys = [(state, each) for state, paddings in self._paddings.items() for each in paddings]
        most_outputs = max(padding.outputs for _, padding in keys)

        self._graphs: dict[tuple[AttentionState, Padding], _Graph] = {}
        # The largest goes first, so that the rest fit in the memory that it used.
        for state, padding in sorted(keys, key=lambda key: key[1], reverse=True):
            batch = builder.build_dummy(state, padding, limits.context)
            if not self._graphs:  # they share one buffer of logits, or each would hold its own
                logits = forward(batch)
                self._logits = logits.new_empty(most_outputs, logits.shape[1])
            replay = record(functools.partial(_run, forward, batch, self._logits))
            self._graphs[state, padding] = _Graph(batch.tensors(), replay)

    def padding(self, plan: Plan[Sequence], state: AttentionState) -> Padding | None:
        """Returns the sizes of the smallest graph that can serve `plan`, if one can."""
        if any(_has_media(span) for span in plan if span.sequence.media):
            return None
        tokens = sum([span.end - span.start for span in plan])
        outputs = tokens
        if not state.short_queries:
            outputs = max(len(plan), Shape.of(plan).outputs)
        for padding in self._paddings.get(_graph_state(state), ()):
            if padding.tokens >= tokens and padding.outputs >= outputs:
                return padding if padding.tokens - tokens <= MAX_PADDING_TOKENS else None
        return None

    def graph_for(self, batch: Batch) -> _Graph | None:
        if batch.media_rows.shape[0]:
            return None
        sizes = Padding(
            tokens=batch.token_ids.shape[0],
            seqs=batch.attention.seq_lens.shape[0],
            outputs=batch.output_rows.shape[0],
        )
        return self._graphs.get((_graph_state(batch.attention.state), sizes))

    def replay(self, batch: Batch) -> Tensor | None:
        """Returns logits that start with the batch's, or None if it has no graph."""
        graph = self.graph_for(batch)
        if graph is None:
            return None
        _copy_inputs(batch.tensors(), graph.inputs)
        graph.replay()
        return self._logits


def record_graphs(
    forward: Forward, builder: BatchBuilder, limits: GraphLimits, device: torch.device
) -> Graphs | None:
    """Each set of graphs has its own stream and memory, so that dropping one harms no other."""
    record = cuda.graph_recorder(device)
    return Graphs(forward, builder, limits=limits, record=record) if record else None


def _graph_state(state: AttentionState) -> AttentionState:
    return state if state.short_queries else _MIXED


def _paddings(limits: GraphLimits) -> dict[AttentionState, list[Padding]]:
    """Returns the sizes to record for each state, smallest first."""
    most_seqs = min(limits.max_num_seqs, limits.budget)
    decode_sizes = _up_to(_DECODE_TOKENS, most_seqs)
    paddings = {AttentionState.DECODE_ONLY: [Padding(size, size, size) for size in decode_sizes]}

    if limits.verifies_drafts:
        sizes = _up_to(_DECODE_TOKENS, min(most_seqs + MAX_EXTRA_ROWS, limits.budget))
        paddings[AttentionState.SPEC_DECODE] = [Padding(size, size, size) for size in sizes[1:]]

    most_tokens = limits.budget
    if limits.weight_bytes > _LARGE_MODEL_BYTES:
        most_tokens = min(most_tokens, _MOST_MIXED_TOKENS_IF_LARGE)
    most_outputs = max(decode_sizes[-1], _FEW_OUTPUTS)
    paddings[_MIXED] = []
    for tokens in _up_to(_MIXED_TOKENS, most_tokens):
        for outputs in sorted({_FEW_OUTPUTS, min(tokens, most_outputs)}):
            # One more sequence holds the padding's tokens.
            paddings[_MIXED].append(Padding(tokens, seqs=outputs + 1, outputs=outputs))
    return paddings


def _up_to(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Returns the sizes up to the first that holds `most`."""
    return sizes[: bisect.bisect_left(sizes, most) + 1]


def _run(forward: Forward, batch: Batch, logits: Tensor) -> None:
    logits[: batch.output_rows.shape[0]].copy_(forward(batch))


def _has_media(span: Span[Sequence]) -> bool:
    media = span.sequence.media
    return media is not None and bool(media.rows[media.within(span.start, span.end)])


def _copy_inputs(tensors: dict[str, Tensor], buffers: dict[str, Tensor]) -> None:
    """Copies a batch's tensors into a graph's, most of them in one launch."""
    targets = []
    sources = []
    for name, source in tensors.items():
        if source.shape != buffers[name].shape:  # a block table is seldom at its widest
            buffers[name][tuple(map(slice, source.shape))].copy_(source)
        elif source.numel():
            targets.append(buffers[name])
            sources.append(source)
    torch._foreach_copy_(targets, sources)
