"""The sequences that have yet to start, in the orders in which they may."""

import heapq
from collections.abc import Iterator
from typing import Generic

from .blocks import BlockPool, S

_MEASURED_IN_A_STEP = 8  # sequences that are looked up in the prefix cache before their turn


class RequestQueue(Generic[S]):
    """A heap of waiting sequences. One that has stopped waiting is dropped when it comes first."""

    def __init__(self, waiting: set[S]) -> None:
        self.entries: list[tuple[tuple[int, ...], S]] = []
        self._waiting = waiting
        self._skipped: list[tuple[tuple[int, ...], S]] = []

    def __bool__(self) -> bool:
        while self.entries and self.first() not in self._waiting:
            heapq.heappop(self.entries)
        return bool(self.entries)

    def push(self, key: tuple[int, ...], sequence: S) -> None:
        heapq.heappush(self.entries, (key, sequence))

    def first(self) -> S:
        return self.entries[0][1]

    def skip_first(self) -> None:
        """Hides the first sequence until `restore_skipped`."""
        self._skipped.append(heapq.heappop(self.entries))

    def restore_skipped(self) -> None:
        while self._skipped:
            self.push(*self._skipped.pop())

    def compact(self) -> None:
        if len(self.entries) > 4 * len(self._waiting):  # most of it has stopped waiting
            self.entries = sorted({entry for entry in self.entries if entry[1] in self._waiting})


class WaitingQueue(Generic[S]):
    """Within a priority, the usual order is by arrival. The order by length finds short prompts.

    Large calls have heaps of their own, so that a cap on them holds up no other.
    """

    def __init__(self) -> None:
        self._members: set[S] = set()
        # Each is a pair: that of small calls, and that of large ones.
        self._by_arrival = RequestQueue(self._members), RequestQueue(self._members)
        self._by_length = RequestQueue(self._members), RequestQueue(self._members)
        self._unmeasured: dict[S, None] = {}  # a set that keeps its order

    def __contains__(self, sequence: object) -> bool:
        return sequence in self._members

    def __iter__(self) -> Iterator[S]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def add(self, sequence: S) -> None:
        self._members.add(sequence)
        self._unmeasured[sequence] = None
        self._by_arrival[sequence.in_large_call].push(sequence.sort_key, sequence)
        self._push_by_length(sequence, sequence.length)

    def discard(self, sequence: S) -> None:
        self._members.discard(sequence)
        self._unmeasured.pop(sequence, None)
        for queue in (*self._by_arrival, *self._by_length):
            queue.compact()

    def next_queue(self, *, by_length: bool, large: bool) -> RequestQueue[S] | None:
        """Returns the heap whose first sequence is next. `large` says if large calls may start."""
        pair = self._by_length if by_length else self._by_arrival
        queues = pair if large else pair[:1]
        return min(filter(None, queues), key=lambda queue: queue.entries[0], default=None)

    def first_small(self) -> S | None:
        queue = self.next_queue(by_length=False, large=False)
        return queue.first() if queue else None

    def restore_skipped(self) -> None:
        for queue in (*self._by_arrival, *self._by_length):
            queue.restore_skipped()

    def measure(self, pool: BlockPool) -> None:
        """Moves the latest arrivals up the order by length, if most of their text is cached."""
        for _ in range(min(_MEASURED_IN_A_STEP, len(self._unmeasured))):
            sequence, _ = self._unmeasured.popitem()
            if hits := pool.find(sequence):
                self._push_by_length(sequence, sequence.length - len(hits) * pool.block_size)

    def _push_by_length(self, sequence: S, length: int) -> None:
        priority, *order = sequence.sort_key
        self._by_length[sequence.in_large_call].push((priority, length, *order), sequence)
