"""The sequences that have yet to start, in the two orders in which they may."""

import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

from .blocks import BlockPool
from .sequence import Sequence

_MEASURED_IN_A_STEP = 8  # sequences that are looked up in the prefix cache before their turn

S = TypeVar("S", bound=Sequence)


class Line(Generic[S]):
    """A heap of waiting sequences. One that has stopped waiting is dropped when it comes first."""

    def __init__(self, waiting: set[S]) -> None:
        self.entries: list[tuple[tuple[int, ...], S]] = []
        self._waiting = waiting
        self._passed_over: list[tuple[tuple[int, ...], S]] = []

    def push(self, key: tuple[int, ...], sequence: S) -> None:
        heapq.heappush(self.entries, (key, sequence))

    def first(self) -> S | None:
        while self.entries:
            _, sequence = self.entries[0]
            if sequence in self._waiting:
                return sequence
            heapq.heappop(self.entries)
        return None

    def pass_over(self) -> None:
        """Hides the first sequence until `restore`."""
        self._passed_over.append(heapq.heappop(self.entries))

    def restore(self) -> None:
        while self._passed_over:
            self.push(*self._passed_over.pop())


class Waiting(Generic[S]):
    """Within a priority, `by_arrival` is the usual order, and `by_length` finds short prompts."""

    def __init__(self) -> None:
        self._members: set[S] = set()
        self.by_arrival = Line(self._members)
        self.by_length = Line(self._members)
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
        self.by_arrival.push(sequence.sort_key, sequence)
        self._push_by_length(sequence, sequence.length)

    def discard(self, sequence: S) -> None:
        self._members.discard(sequence)
        self._unmeasured.pop(sequence, None)
        for line in (self.by_arrival, self.by_length):
            if len(line.entries) > 4 * len(self._members):  # most of it has stopped waiting
                line.entries = sorted({each for each in line.entries if each[1] in self._members})

    def measure(self, pool: BlockPool) -> None:
        """Moves the latest arrivals up `by_length` if most of their text is cached."""
        for _ in range(min(_MEASURED_IN_A_STEP, len(self._unmeasured))):
            sequence, _ = self._unmeasured.popitem()
            if hits := pool.find(sequence):
                self._push_by_length(sequence, sequence.length - len(hits) * pool.block_size)

    def _push_by_length(self, sequence: S, length: int) -> None:
        priority, arrival = sequence.sort_key
        self.by_length.push((priority, length, arrival), sequence)
