"""Calls the producers that the operator has listed, and no other server."""

import asyncio
import contextlib
import http.client
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import msgspec

from ..errors import one_line
from .messages import ENGINE_ROUTE, EngineId, TransferError

_THREADS_FOR_A_PEER = 8
_SMALL_REPLY_BYTES = 1024


class Answer(NamedTuple):
    status: int
    content: bytearray


class Peers(Protocol):
    async def post(self, engine_id: str, route: str, body: bytes, max_bytes: int) -> Answer:
        """Calls the producer that has this id, or raises `TransferError`. It can be cancelled."""
        ...


class HttpPeers:
    def __init__(self, urls: Sequence[str], api_key: str | None, timeout: float) -> None:
        self._peers = [_Peer(url, api_key, timeout) for url in urls]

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
    """`http.client` follows no redirect and uses no proxy, so it calls only this address.

    Each peer has threads of its own, so that one that hangs does not hold up the others.
    """

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = url
        self.engine_id: str | None = None
        self._address = urlsplit(url)
        self._timeout = timeout
        self._threads = ThreadPoolExecutor(_THREADS_FOR_A_PEER, "microengine-kv-peer")
        self._headers = {"Content-Type": b"application/json"}
        if api_key is not None:
            self._headers["Authorization"] = b"Bearer " + api_key.encode()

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
        is_secure = self._address.scheme == "https"
        connect = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        sockets: list[socket.socket] = []

        def exchange() -> Answer:
            connection = connect(self._address.netloc, timeout=self._timeout)
            with contextlib.closing(connection):
                path = self._address.path.rstrip("/") + route
                connection.request(method, path, body, self._headers)
                sockets.append(connection.sock)
                with connection.getresponse() as response:
                    limit = max_bytes if response.status == 200 else _SMALL_REPLY_BYTES
                    content = bytearray(limit)
                    del content[response.readinto(content) :]
                    return Answer(response.status, content)

        try:
            return await asyncio.wrap_future(self._threads.submit(exchange))
        except TimeoutError:
            raise TransferError("timeout", "it did not answer in time") from None
        except (OSError, http.client.HTTPException) as error:
            raise TransferError("unreachable", one_line(error)) from None
        finally:
            # This frees a thread that is still reading from a peer that sends slowly.
            for each in sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
