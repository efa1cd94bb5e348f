"""A Ray Serve application: a front, and replicas that each run the ordinary server.

The front reads the start of each request's prompt, by which the router picks a replica.
"""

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
from ..server.options import ServeOptions, check_adapter_names, serving_defaults
from ..server.wire import END_OF_STREAM, error_event, error_response
from .resources import reserve
from .routing import PrefixRouter, prefix_of

_REPLICA_LOST = HTTPException(503, "the replica that held this request was lost")
_FORWARDED_SCOPE_KEYS = ("type", "method", "path", "root_path", "headers", "query_string")


def build_app(args: dict[str, Any]) -> Any:
    """Builds the application from `num_replicas` and the options of `microengine serve`."""
    known = ["num_replicas", *EngineConfig.__struct_fields__, *ServeOptions.__struct_fields__]
    reject_unknown(args, known)
    for name in ("host", "port"):
        if name in args:
            raise InvalidInputError(f"{name} belongs in Ray Serve's http_options", name)
    if args.get("control_folder") is not None:
        message = "control_folder cannot be used on Ray Serve: a call would reach only one replica"
        raise InvalidInputError(message, "control_folder")

    num_replicas = checked("num_replicas", args.get("num_replicas", 1), Count)
    values = serving_defaults() | args
    options = ServeOptions(**pick(values, ServeOptions))
    config = EngineConfig(**pick(values, EngineConfig))
    served_name = options.served_model_name or config.model
    check_adapter_names(config.lora_modules or {}, served_name, "lora_modules")
    reservation = reserve(config, num_replicas)

    # Ray's default of 5 would starve batching. Twice the server's own limit leaves it to the
    # server to send the 429.
    requests_per_replica = 2 * options.max_queued_requests
    router: dict[str, Any] = {"request_router_class": PrefixRouter}
    replicas: Any = serve.deployment(
        _Replica,
        name="Replica",
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": reservation.num_cpus, "num_gpus": reservation.num_gpus},
        max_ongoing_requests=requests_per_replica,
        graceful_shutdown_timeout_s=options.shutdown_timeout,
        request_router_config=RequestRouterConfig(**router),
    )
    front: Any = serve.deployment(
        _Front,
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=num_replicas * requests_per_replica,
        graceful_shutdown_timeout_s=options.shutdown_timeout,
    )
    return front.bind(replicas.bind(reservation.config, options), options.max_body_bytes)


class _Replica:
    """One engine, behind the same application that `microengine serve` runs."""

    def __init__(self, config: EngineConfig, options: ServeOptions) -> None:
        # These import torch, which the front has no use for.
        from ..engine.serving import ServingEngine
        from ..server.app import create_app

        self._engine = ServingEngine(config)
        self._stall_timeout = options.stall_timeout
        self._app = create_app(self._engine, config.model, options)

    def check_health(self) -> None:
        if self._engine.stopped:
            raise RuntimeError("the engine has stopped")
        if self._engine.seconds_in_step() > self._stall_timeout:
            raise RuntimeError("the engine's steps have stopped advancing")

    async def respond(self, prefix: bytes, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Yields the ASGI messages of the server's response. `prefix` is only for the router."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        sent: asyncio.Queue[Message | None] = asyncio.Queue()

        answering = asyncio.create_task(self._app(scope, received.get, sent.put))
        answering.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while True:
                message = await sent.get()
                if message is None:
                    break
                yield message
            await answering
        finally:
            answering.cancel()


class _Front:
    """Takes HTTP requests, and passes each to a replica."""

    def __init__(self, replicas: Any, max_body_bytes: int) -> None:
        self._replicas = replicas.options(stream=True)
        self._max_body_bytes = max_body_bytes

    async def __call__(self, http: Request) -> Response:
        if http.url.path.endswith("/metrics"):
            return error_response(HTTPException(404, "replicas count apart: use Ray's own metrics"))

        body = await self._read_body(http)
        scope = {key: http.scope[key] for key in _FORWARDED_SCOPE_KEYS}
        messages = self._replicas.respond.remote(prefix_of(body), scope, body)
        try:
            return await _relay(messages)
        except RayError:
            return error_response(_REPLICA_LOST)
        except asyncio.CancelledError:
            messages.cancel()
            raise

    async def _read_body(self, http: Request) -> bytes:
        """Reads the body, or of one that is too large, enough for the replica to refuse it."""
        content = bytearray()
        async for chunk in http.stream():
            content += chunk
            if len(content) > self._max_body_bytes:
                break
        return bytes(content)


async def _relay(messages: Any) -> Response:
    """Makes a response of the ASGI messages that a replica sends."""
    start = await anext(messages)
    headers = {name.decode(): value.decode() for name, value in start["headers"]}
    if headers.get("content-type", "").startswith("text/event-stream"):
        return StreamingResponse(_relay_stream(messages), start["status"], headers)

    pieces = [message["body"] async for message in messages]
    return Response(b"".join(pieces), start["status"], headers)


async def _relay_stream(messages: Any) -> AsyncIterator[bytes]:
    try:
        async for message in messages:
            yield message["body"]
    except RayError:
        yield error_event(_REPLICA_LOST) + END_OF_STREAM
    finally:
        messages.cancel()
