"""Records decode steps at a few sizes, and replays them on padded batches."""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from microengine_kernels.cuda import Work

from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from .attention import AttentionState
from .batch_builder import Batch, Padding, build_batch, dummy_sequence

_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))


def _inputs(batch: Batch) -> tuple[Tensor, ...]:
    paging = batch.attention
    return (
        batch.token_ids,
        batch.positions,
        batch.output_rows,
        paging.query_start_loc,
        paging.seq_lens,
        paging.slot_mapping,
    )


def _has_media(span: Span[Sequence]) -> bool:
    media = span.sequence.media
    return media is not None and bool(media.rows[media.within(span.start, span.end)])


class Graphs:
    """The tensors of the dummy batch that a graph was recorded on are its static buffers."""

    def __init__(self, model: Callable[[Batch], Tensor], spare_block: int) -> None:
        self._model, self._spare_block = model, spare_block
        self._sizes: dict[AttentionState, list[int]] = {}
        self._graphs: dict[tuple[AttentionState, int], tuple[Batch, Work]] = {}
        self._logits: Tensor | None = None  # shared, or each graph would hold its own

    def record(
        self,
        recorder: Callable[[Work], Work],
        device: torch.device,
        block_size: int,
        context: int,
        most_tokens: dict[AttentionState, int],
    ) -> None:
        dummy = dummy_sequence(
            max(context, 3), block_size, self._spare_block
        )  # its block table is the widest
        plans = {
            AttentionState.DECODE_ONLY: [Span(dummy, 1, 2, 2)],
            AttentionState.SPEC_DECODE: [Span(dummy, 1, 3, 2, drafts=(0,))],
        }
        for state, most in most_tokens.items():
            least = plans[state][0].end - 1
            self._sizes[state] = [
                size for size in _SIZES[: bisect.bisect_left(_SIZES, most) + 1] if size >= least
            ]
        # The largest goes first, so that the rest fit in the memory that it used.
        for size, state in sorted(
            ((n, s) for s in self._sizes for n in self._sizes[s]), key=lambda pair: -pair[0]
        ):
            batch = build_batch(
                plans[state], block_size, device, padding=Padding(size, self._spare_block)
            )
            if self._logits is None:
                self._logits = self._model(batch).clone()
            self._graphs[state, size] = (
                batch,
                recorder(functools.partial(_run, self._model, batch, self._logits)),
            )

    def padding(self, plan: Plan[Sequence]) -> Padding | None:
        """What makes `plan` fit a graph, if one can serve it."""
        if not self._sizes or any(map(_has_media, plan)):
            return None
        sizes, tokens = (
            self._sizes.get(AttentionState.of(plan), []),
            sum(span.end - span.start for span in plan),
        )
        index = bisect.bisect_left(sizes, tokens)
        return Padding(sizes[index], self._spare_block) if index < len(sizes) else None

    def replay(self, batch: Batch) -> Tensor | None:
        graph = self._graphs.get((batch.attention.state, batch.token_ids.shape[0]))
        if graph is None or self._logits is None or batch.media_rows.shape[0]:
            return None
        static, replay = graph
        for target, source in zip(_inputs(static), _inputs(batch), strict=True):
            target.copy_(source)
        tables = batch.attention.block_tables
        static.attention.block_tables[:, : tables.shape[1]].copy_(tables)
        replay()
        return self._logits[: batch.layout.num_outputs]


def _run(model: Callable[[Batch], Tensor], batch: Batch, logits: Tensor) -> None:
    logits[: batch.output_rows.shape[0]].copy_(model(batch))
