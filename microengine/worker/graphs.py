"""Records decode steps at a few sizes, and replays them on padded batches."""

import bisect
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from microengine_kernels.cuda import Work

from ..batch import AttentionState, Batch
from ..models.model import Forward
from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from .batch_builder import BatchBuilder, dummy_sequence
from .kv_cache import KVCache

_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))


class GraphLimits(NamedTuple):
    """Which steps get graphs."""

    context: int  # the most tokens of one sequence
    most_tokens: Mapping[AttentionState, int]  # of a step, in each state that has graphs


class _Graph(NamedTuple):
    inputs: dict[str, Tensor]  # the tensors of the batch that it was recorded on
    replay: Work


class Graphs:
    """The recorded steps of one model on one cache."""

    def __init__(
        self,
        forward: Forward,
        builder: BatchBuilder,
        cache: KVCache,
        limits: GraphLimits,
        record: Callable[[Work], Work],
    ) -> None:
        # Its block table is as wide as any can be.
        dummy = dummy_sequence(max(limits.context, 3), cache)
        decode = Span(dummy, start=1, end=2, length=2)
        spans = {
            AttentionState.DECODE_ONLY: decode,
            AttentionState.SPEC_DECODE: decode.with_drafts([0]),
        }
        self._sizes = {
            state: _sizes(least=spans[state].end - spans[state].start, most=most)
            for state, most in limits.most_tokens.items()
        }

        self._graphs: dict[tuple[AttentionState, int], _Graph] = {}
        # The largest goes first, so that the rest fit in the memory that it used.
        keys = [(state, size) for state, sizes in self._sizes.items() for size in sizes]
        for state, size in sorted(keys, key=lambda key: key[1], reverse=True):
            batch = builder.build([spans[state]], state, padded_size=size)
            if not self._graphs:
                self._logits = forward(batch).clone()  # shared, or each graph would hold its own
            replay = record(functools.partial(_run, forward, batch, self._logits))
            self._graphs[state, size] = _Graph(batch.tensors(), replay)

    def padded_size(self, plan: Plan[Sequence], state: AttentionState) -> int:
        """Returns the size of the smallest graph that can serve `plan`, or 0 if none can."""
        if state not in self._sizes or any(
            _has_media(span) for span in plan if span.sequence.media
        ):
            return 0
        sizes = self._sizes[state]
        index = bisect.bisect_left(sizes, sum(span.end - span.start for span in plan))
        return sizes[index] if index < len(sizes) else 0

    def replay(self, batch: Batch) -> Tensor | None:
        """Returns the batch's logits, or None if it has no graph."""
        graph = self._graphs.get((batch.attention.state, batch.token_ids.shape[0]))
        if graph is None or batch.media_rows.shape[0]:
            return None
        for name, source in batch.tensors().items():
            if source.numel():
                _leading_part(graph.inputs[name], source).copy_(source)
        graph.replay()
        return self._logits[: batch.host.num_outputs]


def _sizes(least: int, most: int) -> list[int]:
    """Returns the sizes to record, up to the first that holds `most` tokens."""
    return [size for size in _SIZES[: bisect.bisect_left(_SIZES, most) + 1] if size >= least]


def _run(forward: Forward, batch: Batch, logits: Tensor) -> None:
    logits[: batch.output_rows.shape[0]].copy_(forward(batch))


def _has_media(span: Span[Sequence]) -> bool:
    media = span.sequence.media
    return media is not None and bool(media.rows[media.within(span.start, span.end)])


def _leading_part(buffer: Tensor, source: Tensor) -> Tensor:
    """Returns the part of a static buffer that `source` fills. Block tables are often narrower."""
    if buffer.shape == source.shape:
        return buffer
    return buffer[tuple(map(slice, source.shape))]
