"""Keeps parts of the prefix cache from being evicted while they travel."""

import threading
from collections import Counter
from collections.abc import Collection

from ..scheduler.blocks import BlockPool
from ..scheduler.snapshots import SnapshotPool
from ..scheduler.store import Store
from ..scheduler.windows import WindowedPool
from ..updates.orders import Kind

Part = tuple[Kind, int]  # with the index of the block whose key it has


class Hold:
    """The places of all that a prompt needs in order to go on from the end of some blocks."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []  # of those blocks
        self.cache_epoch = 0
        self.places: dict[Part, int] = {}  # empty until it is taken, and after it is released
        self.missing: list[Part] = []  # the parts that were not cached, and have new places
        self.lock = threading.Lock()  # held while its places are copied beside the steps


class Holds:
    """Only the thread of the steps may change it."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._stores: dict[Kind, Store] = {"blocks": pool.blocks}
        self._sizes: dict[Kind, int] = {"blocks": pool.num_blocks}
        self._num_held: Counter[Kind] = Counter()
        if isinstance(pool, WindowedPool):
            self._stores["windows"] = pool.window_blocks
            self._sizes["windows"] = pool.all_quotas
        if isinstance(pool, SnapshotPool):
            self._stores["states"] = pool.snapshots
            self._sizes["states"] = pool.snapshots.size

    def within_budget(self, num_blocks: int) -> bool:
        """Holds may take half of each store. One that is alone may take more."""
        if not self._num_held.total():
            return True
        return all(
            self._num_held[kind] + len(self._indices(kind, num_blocks)) <= size // 2
            for kind, size in self._sizes.items()
        )

    def fits(self, keys: list[bytes], spare: int) -> bool:
        """Returns whether `take` would leave this many blocks free."""
        for kind, store in self._stores.items():
            indices = self._indices(kind, len(keys))
            cached = [store.place_of[keys[i]] for i in indices if keys[i] in store.place_of]
            needed = len(indices) - sum(map(store.is_used, cached))
            if needed + (spare if kind == "blocks" else 0) > store.num_free:
                return False
        if isinstance(self._pool, WindowedPool):
            return len(self._indices("windows", len(keys))) + spare <= self._pool.free_quota
        return True

    def take(self, hold: Hold, keys: list[bytes], cache_epoch: int) -> None:
        """Gives a hold the cached places, and then new ones, which might have evicted those."""
        places = {}
        for kind, store in self._stores.items():
            for index in self._indices(kind, len(keys)):
                if keys[index] in store.place_of:
                    places[kind, index] = store.place_of[keys[index]]
                    store.share(places[kind, index])
                else:
                    hold.missing.append((kind, index))
        for kind, index in hold.missing:
            places[kind, index] = self._stores[kind].take()

        hold.keys = keys
        hold.cache_epoch = cache_epoch
        hold.places = places
        self._count(places, +1)

    def publish(self, hold: Hold, parts: Collection[Part]) -> None:
        """Offers parts that have been filled to the prefix cache."""
        for kind, index in parts:
            self._stores[kind].publish(hold.places[kind, index], hold.keys[index])

    def release(self, hold: Hold) -> None:
        """It is safe to repeat."""
        with hold.lock:
            places, hold.places = hold.places, {}
        # An ending is useless without its beginning, so it is evicted first.
        for (kind, _), place in sorted(places.items(), reverse=True):
            self._stores[kind].release(place)
        self._count(places, -1)

    def _indices(self, kind: Kind, num_blocks: int) -> range:
        pool = self._pool
        if kind == "windows" and isinstance(pool, WindowedPool):
            return range(pool.first_needed(num_blocks * pool.block_size), num_blocks)
        return range(num_blocks - 1 if kind == "states" else 0, num_blocks)

    def _count(self, parts: Collection[Part], sign: int) -> None:
        for kind, _ in parts:
            self._num_held[kind] += sign
            if kind == "windows" and isinstance(self._pool, WindowedPool):
                self._pool.free_quota -= sign  # or a step might find no block to take
