"""The prefix cache of a model with recurrent state.

Cached blocks are of use to such a model only up to a block boundary at which a copy of its state
was kept too. These snapshots are large, so they are taken only where a later request is likely to
resume: near the end of a prompt and of a reply, at a prompt's breakpoints, at intervals, and where
a prompt diverges from a cached one.
"""

from collections import abc
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..core.scheduler.allocator import BlockAllocator
from ..core.scheduler.blocks import BlockPool, S
from ..core.scheduler.plan import Span
from ..core.scheduler.sequence import Sequence

_PROMPT_MARGIN = 8  # tokens; a chat's next turn may lack those that opened the reply
_LEAST_GAIN = 32  # tokens that a snapshot within a prompt must save
_LEAST_INTERVAL = 512  # tokens; it doubles until a prompt has few enough
_MOST_INTERVALS = 16


@dataclass
class _SnapshotState:
    """What one running sequence does with snapshots."""

    stops: list[int]  # the block boundaries of its prompt at which it saves one
    resumes_at: int
    resumes_from: int | None  # held until its first step is committed
    saving: set[int] = field(default_factory=set)  # those that steps in flight are writing
    reply_key: bytes | None = None  # of its reply's latest, which the next one replaces


class SnapshotPool(BlockPool):
    """Also keeps a bounded number of snapshots, each under the key of the block that it ends."""

    def __init__(
        self, num_blocks: int, block_size: int, num_snapshots: int, first_slot: int
    ) -> None:
        """Snapshots lie in the state slots from `first_slot` on."""
        super().__init__(num_blocks, block_size, caching=True)
        self.snapshots = BlockAllocator(num_snapshots)
        self.first_slot = first_slot
        self._states: dict[Sequence, _SnapshotState] = {}

    def find(self, sequence: Sequence) -> list[int] | None:
        """Cuts the hits back to the last snapshot, or waits for one that is about to be saved."""
        hits = super().find(sequence)
        if hits is None:
            return None
        keys = sequence.block_keys
        count = len(hits)
        while count and keys[count - 1] not in self.snapshots.block_of:
            count -= 1
        if count < len(hits) and self._is_promised(keys[len(hits) - 1], len(hits)):
            return None
        return hits[:count]

    def admit(self, sequence: Sequence, hits: abc.Sequence[int], spare: int) -> bool:
        diverges_at = len(super().find(sequence) or ()) * self.block_size
        if not super().admit(sequence, hits, spare):
            return False

        start = len(hits) * self.block_size
        stops = self._stops(sequence, start)
        if diverges_at >= start + _LEAST_GAIN:
            stops.append(diverges_at)

        snapshot = None
        if hits:
            snapshot = self.snapshots.block_of[sequence.block_keys[len(hits) - 1]]
            self.snapshots.share(snapshot)
        self._states[sequence] = _SnapshotState(stops, resumes_at=start, resumes_from=snapshot)
        return True

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        return min([end, *(stop for stop in self._states[sequence].stops if stop > start)])

    def prepare(self, plan: list[Span[S]]) -> list[Span[S]]:
        return [self._with_copies(span) for span in plan]

    def keep_state(self, span: Span[Sequence], positions: range) -> None:
        assert span.save_to is not None
        state = self._states[span.sequence]
        snapshot = span.save_to - self.first_slot
        num_blocks = positions[-1] // self.block_size
        boundary = num_blocks * self.block_size

        if boundary in positions:  # or else the drafts that would have reached it were rejected
            key = span.sequence.block_keys[num_blocks - 1]
            if boundary not in state.stops and key not in self.snapshots.block_of:
                if state.reply_key:
                    self.snapshots.forget(state.reply_key)
                state.reply_key = key
            self.snapshots.publish(snapshot, key)
            if boundary in state.stops:  # a reply's will be replaced in a few steps
                for listener in self.on_cached:
                    listener(span.sequence, range(num_blocks - 1, num_blocks))
        state.saving.remove(snapshot)
        self.snapshots.release(snapshot)

    def publish(self, sequence: Sequence, num_committed: int) -> None:
        super().publish(sequence, num_committed)
        self._stop_resuming(self._states[sequence])

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        self._stop_resuming(state)
        for snapshot in state.saving:
            self.snapshots.release(snapshot)
        super().release(sequence)

    def _stops(self, sequence: Sequence, start: int) -> list[int]:
        """Returns the block boundaries after `start` from which another prompt may well resume."""
        end = len(sequence.token_ids) - _PROMPT_MARGIN
        interval = _LEAST_INTERVAL
        while end // interval > min(_MOST_INTERVALS, self.snapshots.size // 2):
            interval *= 2
        within = [*sequence.breakpoints, *range(interval, end, interval)]
        places = [place for place in within if start + _LEAST_GAIN <= place < end]
        boundaries = {place - place % self.block_size for place in (*places, end)}
        return [boundary for boundary in boundaries if boundary > start]

    def _is_promised(self, key: bytes, num_blocks: int) -> bool:
        """Returns whether a running sequence has yet to save a snapshot after this block."""
        return any(
            num_blocks * self.block_size in state.stops
            and other.num_published < num_blocks
            and other.block_keys[num_blocks - 1] == key
            for other, state in self._states.items()
        )

    def _with_copies(self, span: Span[S]) -> Span[S]:
        state = self._states[span.sequence]
        if state.resumes_from is not None and span.start == state.resumes_at:
            span = replace(span, restore_from=self.first_slot + state.resumes_from)
        if span.save_to is None and self._should_save(span, state) and self.snapshots.num_free:
            snapshot = self.snapshots.take()
            state.saving.add(snapshot)
            span = replace(span, save_to=self.first_slot + snapshot)
        return span

    def _should_save(self, span: Span[S], state: _SnapshotState) -> bool:
        if not span.samples:
            return span.end in state.stops
        # A state can resume after any of its drafts, and those still in flight may be rejected.
        earliest = span.length - max(0, span.num_pending - 1)
        return span.end // self.block_size * self.block_size >= earliest

    def _stop_resuming(self, state: _SnapshotState) -> None:
        if state.resumes_from is not None:
            self.snapshots.release(state.resumes_from)
            state.resumes_from = None
