"""Pulls a prompt's cache from a producer into the prefix cache, before its request starts."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from ..engine.request import Request
from ..updates.orders import Kind
from .holds import Hold, Part
from .messages import (
    CHECKSUM_BYTES,
    READ_ROUTE,
    RELEASE_ROUTE,
    Offer,
    Read,
    Reason,
    Release,
    TransferError,
    TransferParams,
    checksum,
)
from .peers import Answer, Peers
from .site import Site, WeightsId, prompt_of

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SURELY_CACHED_BLOCKS = 2  # a prompt that is shorter may have nothing to offer
_QUOTED_BYTES = 300
_REASON_OF_STATUS: dict[int, Reason] = {404: "not_held", 409: "mismatch"}


@dataclass
class Tally:
    """What a consumer has done so far."""

    num_transfers: int = 0
    num_bytes: int = 0
    seconds: float = 0.0
    fallbacks: Counter[Reason] = field(default_factory=Counter)


class Consumer:
    def __init__(self, site: Site, peers: Peers, timeout: float, room_seconds: float) -> None:
        """A call to a producer may take `timeout`, and a wait for free blocks `room_seconds`."""
        self.tally = Tally()
        self._site = site
        self._peers = peers
        self._timeout = timeout
        self._room_seconds = room_seconds
        self._line_for_room = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio would let them be collected

    @contextlib.asynccontextmanager
    async def pulled(
        self, requests: Sequence[Request], params: TransferParams
    ) -> AsyncIterator[None]:
        """Caches what it can of each request's prompt. The requests then run within the block."""
        engine_id = params.remote_engine_id or ""
        offers = dict(zip(requests, params.remote_offers or (), strict=False))
        with contextlib.ExitStack() as holding:
            try:
                for request in requests:
                    holding.close()  # or a call's prompts could wait for each other's room
                    hold = Hold()
                    holding.callback(self._release, hold)
                    await self._try_to_pull(request, hold, engine_id, offers.get(request))
            finally:
                self._in_background(self._end_leases(engine_id, list(offers.values())))
            self._in_background(self._release_once_started(request, hold))
            yield

    async def _try_to_pull(
        self, request: Request, hold: Hold, engine_id: str, offer: Offer | None
    ) -> None:
        is_short = request.prompt_length < _SURELY_CACHED_BLOCKS * self._site.pool.block_size
        if request.num_unscored:  # to score a prompt, the model must read it
            return
        try:
            if offer and offer.num_tokens:
                await self._pull(request, hold, engine_id, offer)
            elif not is_short:
                raise TransferError("not_held", "no producer has offered it")
        except TransferError as error:
            self.tally.fallbacks[error.reason] += 1
            _log.warning("computing a prompt here, since its transfer failed: %s", error)

    async def _pull(self, request: Request, hold: Hold, engine_id: str, offer: Offer) -> None:
        site = self._site
        if offer.num_tokens >= request.prompt_length or offer.num_tokens % site.pool.block_size:
            raise TransferError("mismatch", f"this prompt cannot go on from {offer.num_tokens}")
        weights = await site.weights()
        await self._wait_for_room(request, hold, offer.num_tokens, weights)

        began_at = time.perf_counter()
        identity = site.identity(request, offer.num_tokens, weights)
        filled: list[Part] = []
        try:
            for kind, indices in self._pieces(hold.missing):
                await self._pull_piece(hold, engine_id, Read(offer.handle, identity, kind, indices))
                filled += [(kind, index) for index in indices]
        finally:
            site.post(functools.partial(site.holds.publish, hold, filled))
        self.tally.num_transfers += 1
        self.tally.seconds += time.perf_counter() - began_at

    async def _wait_for_room(
        self, request: Request, hold: Hold, num_tokens: int, weights: WeightsId
    ) -> None:
        site = self._site
        cache_epoch = site.cache_epoch
        keys = site.pool.keys(prompt_of(request, num_tokens, cache_epoch))

        def take() -> bool:
            is_current = weights.version == site.control.weights_version
            if site.control.refusal or not is_current or cache_epoch != site.cache_epoch:
                raise TransferError("not_held", "this server's cache was emptied")
            scheduler = site.scheduler
            is_starved = bool(scheduler.waiting) and not scheduler.running
            if is_starved or not site.holds.within_budget(len(keys)):
                return False
            if not site.holds.fits(keys, spare=len(scheduler.running)):
                return False
            site.holds.take(hold, keys, cache_epoch)
            return True

        try:
            async with asyncio.timeout(self._room_seconds), self._line_for_room:
                while not await site.between_steps(take):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise TransferError("no_room", "the KV cache had no room for it") from None

    def _pieces(self, parts: list[Part]) -> Iterator[tuple[Kind, list[int]]]:
        for kind in dict.fromkeys(kind for kind, _ in parts):
            indices = [index for its_kind, index in parts if its_kind == kind]
            count = self._site.places_in_a_piece(kind)
            for start in range(0, len(indices), count):
                yield kind, indices[start : start + count]

    async def _pull_piece(self, hold: Hold, engine_id: str, read: Read) -> None:
        site = self._site
        size = len(read.indices) * site.place_bytes(read.kind)
        answer = await self._post(engine_id, READ_ROUTE, read, size + CHECKSUM_BYTES)
        if answer.status != 200:
            said = answer.content[:_QUOTED_BYTES].decode(errors="replace")
            reason = _REASON_OF_STATUS.get(answer.status, "unreachable")
            raise TransferError(reason, f"the producer answered {answer.status}: {said!r}")

        content = memoryview(answer.content)[:size]
        if answer.content[size:] != await site.on_thread(lambda: checksum(read, content)):
            raise TransferError("corrupt", "a piece was cut short, or its checksum is wrong")
        data = torch.frombuffer(answer.content, dtype=torch.uint8)[:size]
        await site.copy_in(hold, read.kind, read.indices, data)
        self.tally.num_bytes += size

    async def _post(self, engine_id: str, route: str, body: object, max_bytes: int) -> Answer:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._peers.post(
                    engine_id, route, msgspec.json.encode(body), max_bytes
                )
        except TimeoutError:
            message = f"the producer did not answer in {self._timeout:g} seconds"
            raise TransferError("timeout", message) from None

    async def _end_leases(self, engine_id: str, offers: list[Offer]) -> None:
        with contextlib.suppress(TransferError):  # they will lapse
            for offer in offers:
                if offer.num_tokens:
                    await self._post(engine_id, RELEASE_ROUTE, Release(offer.handle), max_bytes=0)

    async def _release_once_started(self, request: Request, hold: Hold) -> None:
        """If nothing runs, the hold may be what keeps a request from starting."""
        await asyncio.sleep(_POLL_SECONDS)
        while hold.places and not request.num_admissions and self._site.scheduler.running:
            await asyncio.sleep(_POLL_SECONDS)
        self._release(hold)

    def _release(self, hold: Hold) -> None:
        self._site.post(functools.partial(self._site.holds.release, hold))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
