"""The `KVConnector` of disaggregation. It does what a call's `kv_transfer_params` ask."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, NoReturn

from ..core.request import Request
from ..errors import InvalidInputError
from .consumer import Consumer, Pull
from .messages import Offer, TransferParams
from .pinning import PinnedBlocks
from .producer import Producer


class _Transfer(NamedTuple):
    """What is to be done for one prompt. Its choices share it."""

    request: Request  # the first choice
    pull: Pull | None
    lease: PinnedBlocks | None


class RemoteConnector(NamedTuple):
    producer: Producer | None = None
    consumer: Consumer | None = None

    @property
    def loads_on_arrival(self) -> bool:
        """A lease could lapse while its request queues."""
        return True

    def check(self, params: TransferParams | None, *, streamed: bool) -> None:
        params = params or TransferParams()
        if params.do_remote_prefill and not self.consumer:
            _refuse("do_remote_prefill needs a server whose kv_role is kv_consumer or kv_both")
        if params.do_remote_decode and not self.producer:
            _refuse("do_remote_decode needs a server whose kv_role is kv_producer or kv_both")
        if params.do_remote_decode and streamed:
            _refuse(
                "do_remote_decode cannot be streamed, since a stream has no place for its result"
            )

    @contextlib.asynccontextmanager
    async def stage(
        self, params: TransferParams, requests: Sequence[Request]
    ) -> AsyncIterator[TransferParams | None]:
        """Does this server's stage of a call, whose requests must run within the block.

        A producer gives what the router must carry on, which is complete once the block has ended.
        """
        producer = self.producer if params.do_remote_decode else None
        consumer = self.consumer if params.do_remote_prefill else None
        given = iter(params.remote_offers or ())
        one_at_a_time = asyncio.Lock()
        transfers: list[_Transfer] = []
        for request in requests:
            if request.sampling.choice == 0:
                pull = Pull(params.remote_engine_id or "", next(given, None), one_at_a_time)
                lease = PinnedBlocks() if producer else None
                transfers.append(_Transfer(request, pull if consumer else None, lease))
            request.kv_transfer = transfers[-1]

        offers: list[Offer] = []
        offered = None
        if producer:
            offered = TransferParams(
                do_remote_prefill=True, remote_engine_id=producer.engine_id, remote_offers=offers
            )
        try:
            yield offered
            for request, _, lease in transfers:
                if producer and lease:
                    offers.append(await producer.offer(request, lease))
        finally:
            for index, (_, own_pull, lease) in enumerate(transfers):
                if consumer and own_pull:
                    consumer.stop(own_pull)
                if producer and lease and index >= len(offers):
                    producer.unpin(lease)
            for request in requests:
                request.kv_transfer = None

    def load(self, request: Request, keys: list[bytes]) -> Future[None] | None:
        transfer = request.kv_transfer
        if not (self.consumer and isinstance(transfer, _Transfer) and transfer.pull):
            return None
        return self.consumer.start(transfer.pull, request, keys)

    def on_cached(self, request: Request, indices: range) -> None:
        """A consumer pulls, so nothing is sent ahead."""

    def on_finish(self, request: Request) -> None:
        transfer = request.kv_transfer
        if not (self.producer and isinstance(transfer, _Transfer)):
            return
        if transfer.lease and transfer.request is request:
            self.producer.pin(request, transfer.lease)


def _refuse(problem: str) -> NoReturn:
    raise InvalidInputError(f"kv_transfer_params.{problem}", "kv_transfer_params")
