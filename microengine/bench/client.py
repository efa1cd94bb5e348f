"""A small OpenAI client that times each chunk of a streamed reply."""

import time
from typing import Any, NamedTuple

import httpx2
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
    """Calls one endpoint. Each request has its own connection, and threads may share a client."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self._http = httpx2.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_TIMEOUT_SECONDS,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    def get(self, route: str) -> Any:
        return _checked(self._http.get(route)).json()

    def stream(self, route: str, body: Json, due: float) -> Timing:
        """Streams one reply and times it from `due`, a reading of `time.perf_counter`."""
        try:
            with self._http.stream("POST", route, json=body | _STREAM_FIELDS) as response:
                return _time_events(httpx2.EventSource(_checked(response)), due)
        # The last two come from a reply that is not JSON, or is not shaped like OpenAI's.
        except (httpx2.HTTPError, ValueError, AttributeError) as error:
            return Timing(chunk_times=[], tokens=0, error=one_line(error))


def _checked(response: httpx2.Response) -> httpx2.Response:
    if response.status_code != httpx2.codes.OK:
        detail = response.read()[:_QUOTED_ERROR_BYTES].decode(errors="replace")
        raise ValueError(f"HTTP {response.status_code}: {detail}")
    return response


def _time_events(messages: httpx2.EventSource, due: float) -> Timing:
    chunk_times: list[float] = []
    tokens = None
    finished = False
    for message in messages:
        if message.data.startswith("[DONE]"):
            break
        event = msgspec.json.decode(message.data)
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
