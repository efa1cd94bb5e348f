"""The `KVConnector` that copies new blocks to the disk, and loads those that a request lacks."""

import functools
import hashlib
import logging
import math
from collections.abc import Iterable
from concurrent.futures import Future

from ..config import EngineConfig
from ..control.control import Control
from ..core.request import Request
from ..errors import one_line
from ..kv_transfer.copier import ReadBlocks
from ..kv_transfer.local_cache import LocalCache, prompt_of
from ..kv_transfer.messages import BlockKind
from ..kv_transfer.pinning import Part, PinnedBlocks
from ..threads.pools import ThreadPools
from .folder import CacheFolder
from .load import Load
from .store import Store

_log = logging.getLogger(__name__)

_MOST_LOADS = 4  # of one request, whose blocks may be evicted again before it starts


class _Entries:
    """Names one request's entries, in a way that any process agrees on."""

    def __init__(self, cache: LocalCache, request: Request) -> None:
        self.loads_left = _MOST_LOADS
        self._pool = cache.pool
        self._fingerprint = cache.fingerprint()
        self._text = prompt_of(request, 0)
        self._text.token_ids = request.token_ids  # which grows
        self._text.lora_digest = request.lora_digest

    def key(self, kind: BlockKind, index: int) -> str:
        block_key = self._pool.keys(self._text)[index]
        return hashlib.sha256(f"{self._fingerprint}{kind}".encode() + block_key).hexdigest()


class DiskConnector:
    loads_on_arrival = False  # in a queue, the loads would evict each other

    def __init__(self, config: EngineConfig, control: Control, threads: ThreadPools) -> None:
        assert config.prefix_cache_dir
        folder = CacheFolder(config.prefix_cache_dir, config.prefix_cache_max_bytes)
        self.store = Store(folder, threads)
        self._cache = LocalCache(control, threads, "prefix_cache_dir")
        self._allocators = self._cache.pinner.allocators
        self._threads = threads
        self._entries: dict[Request, _Entries] = {}
        self._loads: dict[tuple[BlockKind, bytes], Future[bool]] = {}  # by each missing part

    def load(self, request: Request, keys: list[bytes]) -> Future[bool] | None:
        cache = self._cache
        entries = self._entries_of(request)
        if entries is None or not entries.loads_left or not self._has_room(request):
            return None
        num_hits = len(cache.pool.find(request) or ())
        count = self._resumable_blocks(request, entries, num_hits)
        if count == num_hits:
            return None
        for kind in self._allocators:
            for index in cache.pinner.indices(kind, count):
                if other := self._loads.get((kind, keys[index])):
                    return other
        if not cache.pinner.fits(keys[:count], spare=0):
            return None

        pinned = PinnedBlocks()
        cache.pinner.pin(pinned, keys[:count], request.cache_epoch)
        names = {part: entries.key(*part) for part in pinned.missing}
        done = Load(cache, self.store, self._threads, pinned, names).done
        parts = [(kind, keys[index]) for kind, index in pinned.missing]
        self._loads |= dict.fromkeys(parts, done)
        entries.loads_left -= 1

        def end_load(_: Future[bool]) -> None:
            for part in parts:
                del self._loads[part]
            if not done.result():
                entries.loads_left = 0
            gain = len(cache.pool.find(request) or ()) - num_hits
            self.store.stats["hit_tokens"] += max(0, gain) * cache.pool.block_size

        done.add_done_callback(end_load)
        return done

    def on_cached(self, request: Request, indices: range) -> None:
        self._save(request, [(kind, index) for kind in self._allocators for index in indices])

    def on_finish(self, request: Request) -> None:
        indices = range(request.num_published if request.num_admissions else 0)
        if snapshots := self._allocators.get("states"):
            kept = [index for index in indices if request.block_keys[index] in snapshots.block_of]
            self._save(request, [("states", index) for index in kept[-1:]])
        if entries := self._entries.pop(request, None):
            self.store.touch([entries.key(kind, i) for i in indices for kind in self._allocators])

    def _entries_of(self, request: Request) -> _Entries | None:
        """A request from before a reset has none, since it may have run on other weights."""
        if request.cache_epoch != self._cache.pool.epoch or self._cache.core.stop_reason:
            return None
        if request not in self._entries:
            self._entries[request] = _Entries(self._cache, request)
        return self._entries[request]

    def _has_room(self, request: Request) -> bool:
        """Returns whether the request could start now. If not, a load would be too early."""
        pool = self._cache.pool
        cached = map(pool.blocks.block_of.get, request.block_keys)
        shared = sum(pool.blocks.is_used(block) for block in cached if block is not None)
        needed = math.ceil(request.length / pool.block_size) - shared
        return needed + len(self._cache.core.scheduler.running) <= pool.blocks.num_free

    def _resumable_blocks(self, request: Request, entries: _Entries, num_hits: int) -> int:
        """Returns after how many blocks the request could start, with what is on disk."""
        cache = self._cache

        @functools.cache
        def exists(kind: BlockKind, index: int) -> bool:
            if request.block_keys[index] in self._allocators[kind].block_of:
                return True
            return self.store.has(entries.key(kind, index), cache.block_bytes[kind])

        most = (request.length - 1 - request.num_unscored) // cache.pool.block_size
        longest = next((i for i in range(num_hits, most) if not exists("blocks", i)), most)
        for count in range(longest, num_hits, -1):
            others = [kind for kind in self._allocators if kind != "blocks"]
            if all(exists(k, i) for k in others for i in reversed(cache.pinner.indices(k, count))):
                return count
        return num_hits

    def _save(self, request: Request, parts: Iterable[Part]) -> None:
        """Copies parts out of the cache at once, so that no block waits for the disk."""
        cache = self._cache
        entries = self._entries_of(request)
        if entries is None or self.store.is_behind:
            return
        keys = request.block_keys
        new = [
            (kind, index)
            for kind, index in parts
            if keys[index] in self._allocators[kind].block_of
            and not self.store.has(entries.key(kind, index), cache.block_bytes[kind])
        ]
        for kind, indices in cache.pieces(new):
            blocks = [self._allocators[kind].block_of[keys[index]] for index in indices]
            try:
                content = cache.copy_blocks(ReadBlocks, kind, blocks, {}).numpy()
            except Exception as error:  # it is only a cache, and this is in the middle of a commit
                _log.warning("cannot copy blocks for the disk: %s", one_line(error))
                return
            names = [entries.key(kind, index) for index in indices]
            self.store.write({name: row.data for name, row in zip(names, content, strict=True)})
