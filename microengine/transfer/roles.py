"""Decides what a call's `kv_transfer_params` ask of this server."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, NoReturn

from ..engine.request import Request
from ..errors import InvalidInputError
from .consumer import Consumer
from .messages import TransferParams
from .producer import Producer

# One server's part in a call. It takes a request for each prompt, which must run within the block.
# A producer's gives what the router must carry on, which is complete once the block has ended.
Leg = Callable[[Sequence[Request]], contextlib.AbstractAsyncContextManager[TransferParams | None]]


class Roles(NamedTuple):
    producer: Producer | None = None
    consumer: Consumer | None = None

    def leg(self, params: TransferParams | None, *, streamed: bool) -> Leg:
        params = params or TransferParams()
        if params.do_remote_prefill and not self.consumer:
            _refuse("do_remote_prefill needs a server whose kv_role is kv_consumer or kv_both")
        if params.do_remote_decode and not self.producer:
            _refuse("do_remote_decode needs a server whose kv_role is kv_producer or kv_both")
        if params.do_remote_decode and streamed:
            _refuse(
                "do_remote_decode cannot be streamed, since a stream has no place for its result"
            )
        return functools.partial(self._run, params)

    @contextlib.asynccontextmanager
    async def _run(
        self, params: TransferParams, requests: Sequence[Request]
    ) -> AsyncIterator[TransferParams | None]:
        async with contextlib.AsyncExitStack() as stack:
            offered = None
            if params.do_remote_prefill and self.consumer:
                await stack.enter_async_context(self.consumer.pulled(requests, params))
            if params.do_remote_decode and self.producer:
                offered = await stack.enter_async_context(self.producer.leasing(requests))
            yield offered


def _refuse(problem: str) -> NoReturn:
    raise InvalidInputError(f"kv_transfer_params.{problem}", "kv_transfer_params")
