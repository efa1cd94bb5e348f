"""Leases the cache of the prompts that it has prefilled, and serves their parts."""

import asyncio
import functools
import secrets
from dataclasses import dataclass

from ..core.request import Request
from .copier import ReadBlocks
from .local_cache import LocalCache, prompt_of
from .messages import Offer, Read, TransferError, checksum
from .pinning import PinnedBlocks

_HANDLE_BYTES = 32


@dataclass
class _Lease:
    pinned: PinnedBlocks
    identity: dict[str, str]
    timer: asyncio.TimerHandle | None = None


class Producer:
    def __init__(self, cache: LocalCache, engine_id: str, lease_seconds: float) -> None:
        self.engine_id = engine_id
        self._cache = cache
        self._lease_seconds = lease_seconds
        self._leases: dict[str, _Lease] = {}  # by handle; the event loop's
        self._pinned: dict[PinnedBlocks, None] = {}  # oldest first; changed between steps

    @property
    def num_leases(self) -> int:
        return len(self._pinned)

    async def offer(self, request: Request, pinned: PinnedBlocks) -> Offer:
        """Leases what was pinned when a request ended."""
        num_tokens = len(pinned.keys) * self._cache.pool.block_size
        if num_tokens == 0:
            return Offer(handle="", num_tokens=0)
        handle = secrets.token_urlsafe(_HANDLE_BYTES)
        self._leases[handle] = _Lease(pinned, self._cache.identity(request, num_tokens))
        self._renew(handle)
        return Offer(handle, num_tokens)

    async def read(self, read: Read) -> bytes:
        """Returns the parts that were asked for, and then their checksum. It renews the lease."""
        lease = self._leases.get(read.handle)
        if lease is None:
            raise TransferError("not_held", "there is no such lease: it may have lapsed")
        ours = lease.identity
        if differing := [name for name in ours if read.identity.get(name) != ours[name]]:
            raise TransferError("mismatch", f"the two servers differ in: {', '.join(differing)}")
        parts = lease.pinned.blocks
        if not parts:
            raise TransferError("not_held", "the lease gave way to newer ones")
        is_one_piece = len(read.indices) <= self._cache.blocks_in_a_piece(read.kind)
        if not (is_one_piece and all((read.kind, index) in parts for index in read.indices)):
            raise TransferError("mismatch", "the lease does not have these parts as one piece")

        self._renew(read.handle)
        data = await self._cache.copy(ReadBlocks, lease.pinned, read.kind, read.indices, {})
        content = data.view(-1).numpy().data
        return await self._cache.on_thread(lambda: b"".join([content, checksum(read, content)]))

    def release(self, handle: str) -> None:
        """Ends a lease, if there is one. Its blocks stay in the prefix cache."""
        if lease := self._leases.pop(handle, None):
            if lease.timer:
                lease.timer.cancel()
            self.unpin(lease.pinned)

    def unpin(self, pinned: PinnedBlocks) -> None:
        self._cache.core.call(functools.partial(self._unpin, pinned))

    def _renew(self, handle: str) -> None:
        lease = self._leases[handle]
        if lease.timer:
            lease.timer.cancel()
        loop = asyncio.get_running_loop()
        lease.timer = loop.call_later(self._lease_seconds, self.release, handle)

    # The thread of the steps calls the next two.

    def pin(self, request: Request, pinned: PinnedBlocks) -> None:
        """Pins as much of a prompt as another request could start from."""
        pool = self._cache.pool
        pinner = self._cache.pinner
        if request.num_computed < request.prompt_length:
            return
        prompt = prompt_of(request, request.prompt_length)
        prompt.block_keys = request.block_keys[: request.prompt_length // pool.block_size]
        keys = prompt.block_keys[: len(pool.find(prompt) or ())]
        if not keys:
            return

        while not pinner.within_budget(len(keys)) and self._pinned:
            self._unpin(next(iter(self._pinned)))  # the oldest is the likeliest to be abandoned
        if pinner.fits(keys, spare=0):
            pinner.pin(pinned, keys, request.cache_epoch)
            self._pinned[pinned] = None

    def _unpin(self, pinned: PinnedBlocks) -> None:
        self._pinned.pop(pinned, None)
        self._cache.pinner.unpin(pinned)
