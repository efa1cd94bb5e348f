"""Reads a prompt's entries into pinned blocks, and then offers those to the prefix cache."""

import contextlib
import functools
import time
from collections import deque
from concurrent.futures import Future

import torch
from torch import Tensor

from ..kv_transfer.copier import WriteBlocks
from ..kv_transfer.local_cache import LocalCache
from ..kv_transfer.messages import BlockKind
from ..kv_transfer.pinning import Part, PinnedBlocks
from ..threads.pools import ThreadPools
from .store import Store


class Load:
    """It never waits on a thread for a step, since no one may be running the steps."""

    def __init__(
        self,
        cache: LocalCache,
        store: Store,
        threads: ThreadPools,
        pinned: PinnedBlocks,
        keys: dict[Part, str],
    ) -> None:
        self.done: Future[bool] = Future()  # whether every part was right
        self._cache = cache
        self._store = store
        self._readers = threads["disk-reads"]
        self._pinned = pinned
        self._keys = keys
        self._pieces = deque(cache.pieces(pinned.missing))
        self._filled: list[Part] = []
        self._started = time.perf_counter()
        self._num_readers = threads.sizes["disk-reads"]
        for _ in range(self._num_readers):
            self._readers.submit(self._read)

    def _read(self) -> None:
        """Reads pieces until none is left, one fails, or one must wait for the step."""
        cache = self._cache
        with contextlib.suppress(Exception):  # whatever is not filled is computed
            while True:
                kind, indices = self._pieces.popleft()
                shape = (len(indices), cache.block_bytes[kind])
                content = torch.empty(shape, dtype=torch.uint8, device="cpu")
                rows = zip(indices, content.numpy(), strict=True)
                right = [i for i, row in rows if self._store.read(self._keys[kind, i], row.data)]
                fill = functools.partial(self._fill, kind, indices, content, right)
                if not cache.copies_beside_steps:
                    cache.core.call(fill).add_done_callback(self._read_on)
                    return
                fill()
        cache.core.call(self._end_reader)

    def _read_on(self, _: Future[None]) -> None:
        self._readers.submit(self._read)

    def _fill(self, kind: BlockKind, indices: list[int], content: Tensor, right: list[int]) -> None:
        self._cache.copy_pinned(WriteBlocks, self._pinned, kind, indices, {"content": content})
        self._filled += [(kind, index) for index in right]

    def _end_reader(self) -> None:
        self._num_readers -= 1
        if self._num_readers:
            return
        cache = self._cache
        cache.pinner.publish(self._pinned, self._filled)
        cache.pinner.unpin(self._pinned)
        stats = self._store.stats
        stats["read_bytes"] += sum(cache.block_bytes[kind] for kind, _ in self._filled)
        stats["read_seconds"] += time.perf_counter() - self._started
        self.done.set_result(len(self._filled) == len(self._pinned.missing))
