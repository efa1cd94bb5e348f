"""Calls the producers that the operator has listed, and no other server."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import httpx2
import msgspec

from ..errors import one_line
from .messages import ENGINE_ROUTE, EngineId, TransferError

_LIMITS = httpx2.Limits(max_connections=8, max_keepalive_connections=0)
_SMALL_REPLY_BYTES = 1024


class Answer(NamedTuple):
    status: int
    content: bytearray


class Peers(Protocol):
    async def post(self, engine_id: str, route: str, body: bytes, max_bytes: int) -> Answer:
        """Calls the producer that has this id, or raises `TransferError`. It has no time limit."""
        ...


class HttpPeers:
    def __init__(self, urls: Sequence[str], api_key: str | None) -> None:
        self._peers = [_Peer(url, api_key) for url in urls]

    async def post(self, engine_id: str, route: str, body: bytes, max_bytes: int) -> Answer:
        peer = await self._find(engine_id)
        return await peer.call("POST", route, body, max_bytes)

    async def _find(self, engine_id: str) -> "_Peer":
        """A producer takes a new id each time it starts, so an unknown one is asked about."""
        for peer in self._peers:
            if peer.engine_id == engine_id:
                return peer

        faults = []
        asking = [asyncio.create_task(peer.introduce()) for peer in self._peers]
        try:
            for answer in asyncio.as_completed(asking):
                peer, fault = await answer
                if peer.engine_id == engine_id:
                    return peer
                faults.append(f"{peer.url} {fault}")
        finally:
            for task in asking:
                task.cancel()
        raise TransferError("unreachable", f"kv_peers lacks the producer: {'; '.join(faults)}")


class _Peer:
    """It follows no redirect and uses no proxy, so it calls only this address."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self.engine_id: str | None = None
        headers = {b"Content-Type": b"application/json"}
        if api_key is not None:
            headers[b"Authorization"] = b"Bearer " + api_key.encode()
        self._client = httpx2.AsyncClient(
            base_url=url, headers=headers, timeout=None, limits=_LIMITS, trust_env=False
        )

    async def introduce(self) -> tuple["_Peer", str]:
        """Learns the peer's id. Returns the peer, and what to say if it is not the wanted one."""
        try:
            answer = await self.call("GET", ENGINE_ROUTE, None, _SMALL_REPLY_BYTES)
            if answer.status != 200:
                return self, f"answered {answer.status}"
            self.engine_id = msgspec.json.decode(answer.content, type=EngineId).engine_id
        except (TransferError, msgspec.DecodeError, UnicodeError) as error:
            return self, f"failed ({error})"
        return self, "has another id"

    async def call(self, method: str, route: str, body: bytes | None, max_bytes: int) -> Answer:
        content = bytearray()
        try:
            async with self._client.stream(method, route, content=body) as response:
                limit = max_bytes if response.status_code == 200 else _SMALL_REPLY_BYTES
                with contextlib.suppress(httpx2.RemoteProtocolError):  # the checksum shows a cut
                    async for chunk in response.aiter_raw():
                        content += chunk
                        if len(content) > limit:
                            break
        except httpx2.TransportError as error:
            raise TransferError("unreachable", one_line(error)) from None
        del content[limit:]
        return Answer(response.status_code, content)
