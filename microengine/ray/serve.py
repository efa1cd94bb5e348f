"""A Ray Serve application: a front that reads each request's prefix, and replicas that run the ordinary server."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from ..config import Count, EngineConfig, checked, pick, reject_unknown
from ..errors import InvalidInputError
from ..server.options import ServeOptions, serving_defaults
from ..server.wire import END_OF_STREAM, error_event, error_response
from .resources import reserve
from .routing import PrefixRouter, prefix_of

_LOST = HTTPException(503, "the replica that held this request was lost")


def build_app(args: dict[str, Any]) -> Any:
    """`args` holds `num_replicas`, and the options of `microengine serve`."""
    reject_unknown(
        args, ["num_replicas", *EngineConfig.__struct_fields__, *ServeOptions.__struct_fields__]
    )
    if misplaced := args.keys() & {"host", "port"}:
        raise InvalidInputError(
            f"{min(misplaced)} belongs in Ray Serve's http_options", min(misplaced)
        )
    count, values = (
        checked("num_replicas", args.get("num_replicas", 1), Count),
        serving_defaults() | args,
    )
    options = ServeOptions(**pick(values, ServeOptions))
    config, resources = reserve(EngineConfig(**pick(values, EngineConfig)), count)
    # Ray's default of 5 would starve batching. Twice the server's own limit leaves it to send the 429.
    room, patience = 2 * options.max_queued_requests, options.shutdown_timeout
    router: dict[str, Any] = {"request_router_class": PrefixRouter}
    replicas: Any = serve.deployment(
        _Replica,
        name="Replica",
        num_replicas=count,
        ray_actor_options=resources,
        max_ongoing_requests=room,
        graceful_shutdown_timeout_s=patience,
        request_router_config=RequestRouterConfig(**router),
    )
    front: Any = serve.deployment(
        _Front,
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=count * room,
        graceful_shutdown_timeout_s=patience,
    )
    return front.bind(replicas.bind(config, options), options.max_body_bytes)


class _Replica:
    def __init__(self, config: EngineConfig, options: ServeOptions) -> None:
        from ..engine.core import EngineCore
        from ..engine.thread import Driver
        from ..server.app import create_app

        self._driver = Driver(EngineCore(config))
        self._app = create_app(self._driver, config.model, options)

    def check_health(self) -> None:
        if self._driver.core.stopped:
            raise RuntimeError("the engine has stopped")

    async def respond(self, prefix: bytes, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The server's ASGI messages. `prefix` is for the router."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.create_task(self._app(scope, received.get, sent.put))
        answering.add_done_callback(lambda _: sent.put_nowait({}))
        try:
            while message := await sent.get():
                yield message
            await answering
        finally:
            answering.cancel()


class _Front:
    def __init__(self, replicas: Any, max_body_bytes: int) -> None:
        self._replicas, self._max_body_bytes = replicas.options(stream=True), max_body_bytes

    async def __call__(self, http: Request) -> Response:
        if http.url.path.endswith("/metrics"):
            return error_response(HTTPException(404, "replicas count apart: use Ray's own metrics"))
        content = bytearray()
        async for chunk in http.stream():
            content += chunk
            if len(content) > self._max_body_bytes:  # enough for the replica to refuse
                break
        scope = {
            key: http.scope[key]
            for key in ("type", "method", "path", "root_path", "headers", "query_string")
        }
        messages = self._replicas.respond.remote(prefix_of(body := bytes(content)), scope, body)
        try:
            start = await anext(messages)
            headers = {name.decode(): value.decode() for name, value in start["headers"]}
            if headers.get("content-type", "").startswith("text/event-stream"):
                return StreamingResponse(_events(messages), start["status"], headers)
            return Response(
                b"".join([message["body"] async for message in messages]), start["status"], headers
            )
        except RayError:
            return error_response(_LOST)
        except asyncio.CancelledError:
            messages.cancel()
            raise


async def _events(messages: Any) -> AsyncIterator[bytes]:
    try:
        async for message in messages:
            yield message["body"]
    except RayError:
        yield error_event(_LOST) + END_OF_STREAM
    finally:
        messages.cancel()
