"""Reaches the prefill pool: the front asks it for offers, and decode replicas for their caches."""

import asyncio
import contextlib
from typing import Any

import msgspec
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.types import Scope

from ..errors import one_line
from ..kv_transfer.messages import SCOPE_KEY, TransferError, TransferParams
from ..kv_transfer.peers import Answer
from ..server.options import ServeOptions

_GENERATING_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


class PrefillPool:
    """Calls go through Ray's own transport, so no replica opens a port."""

    def __init__(self, replicas: Any, options: ServeOptions) -> None:
        self._replicas = replicas.options(stream=True)
        self._timeout = options.kv_timeout
        self._headers = [(b"x-api-key", options.api_key.encode())] if options.api_key else []

    async def prefill(self, prefix: bytes, scope: Scope, body: bytes) -> Scope:
        """Returns the scope with which a decode replica goes on.

        If the pool fails or refuses the call, that replica computes the prompt or refuses it too.
        """
        if not scope["path"].endswith(_GENERATING_ROUTES):
            return scope
        offered = TransferParams(do_remote_prefill=True)
        asking = {**scope, SCOPE_KEY: TransferParams(do_remote_decode=True)}
        with contextlib.suppress(TransferError):
            answer = await self._call(prefix, asking, body)
            if answer.status == 200:
                offered = msgspec.json.decode(answer.content, type=TransferParams)
        return {**scope, SCOPE_KEY: offered}

    async def post(self, engine_id: str, route: str, body: bytes, max_bytes: int) -> Answer:
        scope = {
            "type": "http",
            "method": "POST",
            "path": route,
            "root_path": "",
            "headers": self._headers,
            "query_string": b"",
        }
        return await self._call(engine_id, scope, body)

    async def _call(self, wanted: bytes | str, scope: Scope, body: bytes) -> Answer:
        messages = self._replicas.acknowledge_and_respond.remote(wanted, scope, body)
        try:
            # A prefill may take long, but Ray would also wait without end for a replica to exist.
            async with asyncio.timeout(self._timeout):
                await anext(messages)
            start = await anext(messages)
            pieces = [message["body"] async for message in messages]
        except TimeoutError:
            raise TransferError("timeout", "no prefill replica took the call in time") from None
        except (RayError, RayServeException) as error:
            raise TransferError("unreachable", one_line(error)) from None
        finally:
            messages.cancel()
        return Answer(start["status"], bytearray().join(pieces))
