"""Pulls a prompt's cache from a producer into the prefix cache, before its request starts."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from ..core.request import Request
from .copier import WriteBlocks
from .local_cache import LocalCache
from .messages import (
    CHECKSUM_BYTES,
    READ_ROUTE,
    RELEASE_ROUTE,
    Offer,
    Read,
    Reason,
    Release,
    TransferError,
    checksum,
)
from .peers import Answer, Peers
from .pinning import Part, PinnedBlocks

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SURELY_CACHED_BLOCKS = 2  # a prompt that is shorter may have nothing to offer
_QUOTED_BYTES = 300
_REASON_OF_STATUS: dict[int, Reason] = {404: "not_held", 409: "mismatch"}


@dataclass
class TransferStats:
    """What a consumer has done so far."""

    num_transfers: int = 0
    num_bytes: int = 0
    seconds: float = 0.0
    fallbacks: Counter[Reason] = field(default_factory=Counter)


@dataclass
class Pull:
    """One prompt's transfer to this server."""

    engine_id: str
    offer: Offer | None
    one_at_a_time: asyncio.Lock  # for the prompts of a call
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    done: Future[None] | None = None  # once it has started
    has_ended: bool = False


class Consumer:
    def __init__(
        self, cache: LocalCache, peers: Peers, timeout: float, room_seconds: float
    ) -> None:
        """A call to a producer may take `timeout`, and a wait for free blocks `room_seconds`."""
        self.stats = TransferStats()
        self._cache = cache
        self._peers = peers
        self._timeout = timeout
        self._room_seconds = room_seconds
        self._queue_for_room = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio would let them be collected

    def start(self, pull: Pull, request: Request, keys: list[bytes]) -> Future[None] | None:
        """Starts to cache a prompt, whose blocks have these keys. It is called between steps."""
        if pull.done is None and not request.num_unscored:  # to score a prompt, it must be computed
            work = self._try_to_pull(pull, request, keys)
            pull.done = asyncio.run_coroutine_threadsafe(work, pull.loop)
        return pull.done

    def stop(self, pull: Pull) -> None:
        if pull.done:
            pull.done.cancel()
        self._end_lease(pull)

    async def _try_to_pull(self, pull: Pull, request: Request, keys: list[bytes]) -> None:
        if pull.has_ended:  # its client left before it started
            return
        pinned = PinnedBlocks()
        try:
            if pull.offer and pull.offer.num_tokens:
                async with pull.one_at_a_time:
                    await self._pull(pull.engine_id, pull.offer, request, keys, pinned)
            elif request.prompt_length >= _SURELY_CACHED_BLOCKS * self._cache.pool.block_size:
                raise TransferError("not_held", "no producer has offered it")
        except TransferError as error:
            self.stats.fallbacks[error.reason] += 1
            _log.warning("computing a prompt here, since its transfer failed: %s", error)
        finally:
            self._end_lease(pull)
            self._in_background(self._unpin_once_started(request, pinned))

    async def _pull(
        self,
        engine_id: str,
        offer: Offer,
        request: Request,
        keys: list[bytes],
        pinned: PinnedBlocks,
    ) -> None:
        cache = self._cache
        num_blocks, rest = divmod(offer.num_tokens, cache.pool.block_size)
        if offer.num_tokens >= request.prompt_length or rest:
            raise TransferError("mismatch", f"this prompt cannot go on from {offer.num_tokens}")
        identity = cache.identity(request, offer.num_tokens)
        await self._wait_for_room(pinned, keys[:num_blocks], request.cache_epoch)

        began_at = time.perf_counter()
        filled: list[Part] = []
        try:
            for kind, indices in cache.pieces(pinned.missing):
                read = Read(offer.handle, identity, kind, indices)
                await self._pull_piece(pinned, engine_id, read)
                filled += [(kind, index) for index in indices]
        finally:
            cache.core.call(functools.partial(cache.pinner.publish, pinned, filled))
        self.stats.num_transfers += 1
        self.stats.seconds += time.perf_counter() - began_at

    async def _wait_for_room(
        self, pinned: PinnedBlocks, keys: list[bytes], cache_epoch: int | None
    ) -> None:
        cache = self._cache
        scheduler = cache.core.scheduler

        def pin() -> bool:
            if cache_epoch != cache.pool.epoch:
                raise TransferError("not_held", "this server's cache was emptied")
            is_starved = bool(scheduler.waiting) and not scheduler.running
            if is_starved or not cache.pinner.within_budget(len(keys)):
                return False
            if not cache.pinner.fits(keys, spare=len(scheduler.running)):
                return False
            cache.pinner.pin(pinned, keys, cache_epoch)
            return True

        try:
            async with asyncio.timeout(self._room_seconds), self._queue_for_room:
                while not await cache.between_steps(pin):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise TransferError("no_room", "the KV cache had no room for it") from None

    async def _pull_piece(self, pinned: PinnedBlocks, engine_id: str, read: Read) -> None:
        cache = self._cache
        size = len(read.indices) * cache.block_bytes[read.kind]
        answer = await self._post(engine_id, READ_ROUTE, read, size + CHECKSUM_BYTES)
        if answer.status != 200:
            said = answer.content[:_QUOTED_BYTES].decode(errors="replace")
            reason = _REASON_OF_STATUS.get(answer.status, "unreachable")
            raise TransferError(reason, f"the producer answered {answer.status}: {said!r}")

        content = memoryview(answer.content)[:size]
        if answer.content[size:] != await cache.on_thread(lambda: checksum(read, content)):
            raise TransferError("corrupt", "a piece was cut short, or its checksum is wrong")
        data = torch.frombuffer(answer.content, dtype=torch.uint8)[:size]
        await cache.copy(WriteBlocks, pinned, read.kind, read.indices, {"content": data})
        self.stats.num_bytes += size

    async def _post(self, engine_id: str, route: str, body: object, max_bytes: int) -> Answer:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._peers.post(
                    engine_id, route, msgspec.json.encode(body), max_bytes
                )
        except TimeoutError:
            message = f"the producer did not answer in {self._timeout:g} seconds"
            raise TransferError("timeout", message) from None

    def _end_lease(self, pull: Pull) -> None:
        async def release(handle: str) -> None:
            with contextlib.suppress(TransferError):  # it will lapse
                await self._post(pull.engine_id, RELEASE_ROUTE, Release(handle), max_bytes=0)

        if not pull.has_ended and pull.offer and pull.offer.num_tokens:
            self._in_background(release(pull.offer.handle))
        pull.has_ended = True

    async def _unpin_once_started(self, request: Request, pinned: PinnedBlocks) -> None:
        """If nothing runs, the pinned blocks may be what keeps a request from starting."""
        core = self._cache.core
        while pinned.blocks and not (request.num_admissions or request.finished):
            await asyncio.sleep(_POLL_SECONDS)
            if not core.scheduler.running:
                break
        core.call(functools.partial(self._cache.pinner.unpin, pinned))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
