"""Leases the cache of the prompts that it has prefilled, and serves their parts."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from ..engine.request import Request
from .holds import Hold
from .messages import Offer, Read, TransferError, TransferParams, checksum
from .site import Site, WeightsId, prompt_of

_HANDLE_BYTES = 32


@dataclass
class _Lease:
    hold: Hold
    identity: dict[str, str]
    timer: asyncio.TimerHandle | None = None


class Producer:
    def __init__(self, site: Site, engine_id: str, lease_seconds: float) -> None:
        self.engine_id = engine_id
        self._site = site
        self._lease_seconds = lease_seconds
        self._leases: dict[str, _Lease] = {}  # by handle; the event loop's
        self._held: dict[Hold, None] = {}  # oldest first; only the thread of the steps changes it

    @property
    def num_leases(self) -> int:
        return len(self._held)

    @contextlib.asynccontextmanager
    async def leasing(self, requests: Sequence[Request]) -> AsyncIterator[TransferParams]:
        """Leases the prompts of requests that run within the block. Their offers come after it."""
        weights = await self._site.weights()
        holds = [Hold() for _ in requests]
        for request, hold in zip(requests, holds, strict=True):
            request.on_finish = functools.partial(self._hold, request, hold, weights)

        offers: list[Offer] = []
        try:
            yield TransferParams(
                do_remote_prefill=True, remote_engine_id=self.engine_id, remote_offers=offers
            )
        except BaseException:
            for hold in holds:
                self._site.post(functools.partial(self._let_go, hold))
            raise
        for request, hold in zip(requests, holds, strict=True):
            offers.append(self._offer(request, hold, weights))

    async def read(self, read: Read) -> bytes:
        """Returns the parts that were asked for, and then their checksum. It renews the lease."""
        lease = self._leases.get(read.handle)
        if lease is None:
            raise TransferError("not_held", "there is no such lease: it may have lapsed")
        ours = lease.identity
        if differing := [name for name in ours if read.identity.get(name) != ours[name]]:
            raise TransferError("mismatch", f"the two servers differ in: {', '.join(differing)}")
        parts = lease.hold.places
        if not parts:
            raise TransferError("not_held", "the lease gave way to newer ones")
        is_one_piece = len(read.indices) <= self._site.places_in_a_piece(read.kind)
        if not (is_one_piece and all((read.kind, index) in parts for index in read.indices)):
            raise TransferError("mismatch", "the lease does not have these parts as one piece")

        self._renew(read.handle)
        content = (await self._site.copy_out(lease.hold, read.kind, read.indices)).numpy().data
        return await self._site.on_thread(lambda: b"".join([content, checksum(read, content)]))

    def release(self, handle: str) -> None:
        """Ends a lease, if there is one. Its blocks stay in the prefix cache."""
        if lease := self._leases.pop(handle, None):
            if lease.timer:
                lease.timer.cancel()
            self._site.post(functools.partial(self._let_go, lease.hold))

    def _offer(self, request: Request, hold: Hold, weights: WeightsId) -> Offer:
        num_tokens = len(hold.keys) * self._site.pool.block_size
        if num_tokens == 0:
            return Offer(handle="", num_tokens=0)
        handle = secrets.token_urlsafe(_HANDLE_BYTES)
        self._leases[handle] = _Lease(hold, self._site.identity(request, num_tokens, weights))
        self._renew(handle)
        return Offer(handle, num_tokens)

    def _renew(self, handle: str) -> None:
        lease = self._leases[handle]
        if lease.timer:
            lease.timer.cancel()
        loop = asyncio.get_running_loop()
        lease.timer = loop.call_later(self._lease_seconds, self.release, handle)

    # The thread of the steps calls the next two.

    def _hold(self, request: Request, hold: Hold, weights: WeightsId) -> None:
        """Holds as much of a prompt as another request could start from."""
        site = self._site
        was_prefilled = request.num_computed >= request.prompt_length
        if not was_prefilled or weights.version != site.control.weights_version:
            return
        prompt = prompt_of(request, request.prompt_length, request.cache_epoch)
        prompt.block_keys = request.block_keys[: request.prompt_length // site.pool.block_size]
        keys = prompt.block_keys[: len(site.pool.find(prompt) or ())]
        if not keys:
            return

        while not site.holds.within_budget(len(keys)) and self._held:
            self._let_go(next(iter(self._held)))  # the oldest is the likeliest to be abandoned
        if site.holds.fits(keys, spare=0):
            site.holds.take(hold, keys, request.cache_epoch)
            self._held[hold] = None

    def _let_go(self, hold: Hold) -> None:
        self._held.pop(hold, None)
        self._site.holds.release(hold)
