"""A small OpenAI client that times each chunk of a streamed reply."""

import http.client
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from ..errors import one_line

Json = dict[str, Any]

_TIMEOUT_SECONDS = 600
_QUOTED_ERROR_BYTES = 300
_STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}


class Timing(NamedTuple):
    """How one request went.

    Times are seconds since the request was due, so waiting for a free connection counts.
    """

    chunk_times: list[float]
    tokens: int
    error: str | None = None


class Client:
    """Calls one endpoint. Each request has its own connection, so threads may share a client."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self._url = urlsplit(base_url)
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def open(self, route: str, body: Json | None = None) -> http.client.HTTPResponse:
        """POSTs the body, or GETs if there is none. A status other than 200 raises."""
        connection = self._connect()
        path = self._url.path.rstrip("/") + route
        if body:
            connection.request("POST", path, msgspec.json.encode(body), self._headers)
        else:
            connection.request("GET", path, headers=self._headers)

        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            with response:
                detail = response.read(_QUOTED_ERROR_BYTES).decode(errors="replace")
            raise http.client.HTTPException(f"HTTP {response.status}: {detail}")
        return response

    def stream(self, route: str, body: Json, due: float) -> Timing:
        """Streams one reply and times it from `due`, a reading of `time.perf_counter`."""
        try:
            with self.open(route, body | _STREAM_FIELDS) as response:
                return _time_events(_events(response), due)
        # The last two come from a reply that is not JSON, or is not shaped like OpenAI's.
        except (OSError, http.client.HTTPException, ValueError, AttributeError) as error:
            return Timing(chunk_times=[], tokens=0, error=one_line(error))

    def _connect(self) -> http.client.HTTPConnection:
        if self._url.scheme == "https":
            return http.client.HTTPSConnection(self._url.netloc, timeout=_TIMEOUT_SECONDS)
        return http.client.HTTPConnection(self._url.netloc, timeout=_TIMEOUT_SECONDS)


def _events(lines: Iterable[bytes]) -> Iterator[Json]:
    """Yields the JSON of each server-sent event."""
    for line in lines:
        field, _, data = line.partition(b":")
        if field == b"data" and not data.lstrip().startswith(b"[DONE]"):
            yield msgspec.json.decode(data)


def _time_events(events: Iterable[Json], due: float) -> Timing:
    chunk_times: list[float] = []
    tokens = None
    finished = False
    for event in events:
        if event.get("error"):
            return Timing(chunk_times, tokens=0, error=str(event["error"]))
        usage = event.get("usage") or {}
        tokens = usage.get("completion_tokens", tokens)
        for choice in event.get("choices") or ():
            if choice.get("finish_reason") is not None:
                finished = True
            if _has_output(choice):
                chunk_times.append(time.perf_counter() - due)

    if not chunk_times:  # an empty reply arrives when its stream ends
        chunk_times.append(time.perf_counter() - due)
    if tokens is None:  # the endpoint reports no usage
        tokens = len(chunk_times)
    if not finished:
        return Timing(chunk_times, tokens, error="the stream was cut short")
    return Timing(chunk_times, tokens)


def _has_output(choice: Json) -> bool:
    """Tells whether a chunk carries any of the reply. A chat's first may hold only the role."""
    if choice.get("text"):
        return True
    delta = choice.get("delta") or {}
    return any(value for key, value in delta.items() if key != "role")
