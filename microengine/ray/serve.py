"""A Ray Serve application: a front, and replicas that each run the ordinary server.

The front reads the start of each request's prompt, by which the router picks a replica.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from ..config import EngineConfig
from ..errors import InvalidInputError
from ..options import Count, checked, pick, reject_unknown
from ..server.options import ServeOptions, check_adapter_names, check_peers, serving_defaults
from ..server.wire import END_OF_STREAM, error_event, error_response
from .prefill import PrefillPool
from .resources import reserve
from .routing import PrefixRouter, prefix_of

_REPLICA_LOST = HTTPException(503, "the replica that held this request was lost")
_FORWARDED_SCOPE_KEYS = ("type", "method", "path", "root_path", "headers", "query_string")


def build_app(args: dict[str, Any]) -> Any:
    """Builds the application from `num_replicas` and the options of `microengine serve`.

    With `prefill`, prompts go to a pool of their own. It holds the options in which that differs.
    """
    _check_names(args, ["prefill"])
    values = {"num_replicas": 1} | serving_defaults() | args
    num_replicas = checked("num_replicas", values["num_replicas"], Count)
    options = ServeOptions(**pick(values, ServeOptions))

    if args.get("prefill") is None:
        check_peers(options)
        prefill = None
        replicas = _pool("Replica", values, num_replicas, prefill=None)
    else:
        changes = checked("prefill", args["prefill"], dict[str, Any])
        _check_names(changes, [])
        prefill_values = values | {"num_replicas": 1} | changes | {"kv_role": "kv_producer"}
        num_sharing = num_replicas + checked("num_replicas", prefill_values["num_replicas"], Count)
        prefill = _pool("Prefill", prefill_values, num_sharing, prefill=None)
        replicas = _pool("Replica", values | {"kv_role": "kv_consumer"}, num_sharing, prefill)

    front: Any = serve.deployment(
        _Front,
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=num_replicas * _requests_per_replica(options),
        graceful_shutdown_timeout_s=options.shutdown_timeout,
    )
    return front.bind(replicas, prefill, options)


def _check_names(args: dict[str, Any], also_known: list[str]) -> None:
    options = [*EngineConfig.__struct_fields__, *ServeOptions.__struct_fields__]
    reject_unknown(args, ["num_replicas", *also_known, *options])
    for name in ("host", "port"):
        if name in args:
            raise InvalidInputError(f"{name} belongs in Ray Serve's http_options", name)
    if args.get("control_folder") is not None:
        message = "control_folder cannot be used on Ray Serve: a call would reach only one replica"
        raise InvalidInputError(message, "control_folder")
    for name in ("kv_role", "kv_peers"):
        if args.get(name):
            raise InvalidInputError(f"{name} cannot be used on Ray Serve: give prefill", name)


def _pool(name: str, values: dict[str, Any], num_sharing: int, prefill: Any) -> Any:
    """Returns a deployment of replicas. By default, `num_sharing` engines divide the cores."""
    options = ServeOptions(**pick(values, ServeOptions))
    config = EngineConfig(**pick(values, EngineConfig))
    served_name = options.served_model_name or config.model
    check_adapter_names(config.lora_modules or {}, served_name, "lora_modules")
    reservation = reserve(config, num_sharing)

    router: dict[str, Any] = {"request_router_class": PrefixRouter}
    replicas: Any = serve.deployment(
        _Replica,
        name=name,
        num_replicas=values["num_replicas"],
        ray_actor_options={"num_cpus": reservation.num_cpus, "num_gpus": reservation.num_gpus},
        max_ongoing_requests=_requests_per_replica(options),
        graceful_shutdown_timeout_s=options.shutdown_timeout,
        request_router_config=RequestRouterConfig(**router),
    )
    return replicas.bind(reservation.config, options, prefill)


def _requests_per_replica(options: ServeOptions) -> int:
    """Ray's default of 5 would starve batching. This leaves it to the server to send the 429."""
    return 2 * options.max_queued_requests


class _Replica:
    """One engine, behind the same application that `microengine serve` runs."""

    def __init__(self, config: EngineConfig, options: ServeOptions, prefill: Any) -> None:
        # These import torch, which the front has no use for.
        from ..api.serving import ServingEngine
        from ..server.app import create_app
        from ..server.kv_transfer import Cluster

        self._engine = ServingEngine(config)
        self._stall_timeout = options.stall_timeout
        name = serve.get_replica_context().replica_id.unique_id
        cluster = Cluster(name, PrefillPool(prefill, options) if prefill else None)
        self._app = create_app(self._engine, config.model, options, cluster)

    def check_health(self) -> None:
        if self._engine.core.stop_reason:
            raise RuntimeError("the engine has stopped")
        if self._engine.core.seconds_in_step() > self._stall_timeout:
            raise RuntimeError("the engine's steps have stopped advancing")

    async def acknowledge_and_respond(
        self, prefix: bytes | str, scope: Scope, body: bytes
    ) -> AsyncIterator[Message | None]:
        """Yields None at once, which tells the caller that a replica has the call."""
        yield None
        async with contextlib.aclosing(self.respond(prefix, scope, body)) as messages:
            async for message in messages:
                yield message

    async def respond(
        self, prefix: bytes | str, scope: Scope, body: bytes
    ) -> AsyncGenerator[Message, None]:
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

    def __init__(self, replicas: Any, prefill: Any, options: ServeOptions) -> None:
        self._replicas = replicas.options(stream=True)
        self._prefill = PrefillPool(prefill, options) if prefill else None
        self._max_body_bytes = options.max_body_bytes

    async def __call__(self, http: Request) -> Response:
        if http.url.path.endswith("/metrics"):
            return error_response(HTTPException(404, "replicas count apart: use Ray's own metrics"))

        body = await self._read_body(http)
        prefix = prefix_of(body)
        scope: Scope = {key: http.scope[key] for key in _FORWARDED_SCOPE_KEYS}
        if self._prefill:
            scope = await self._prefill.prefill(prefix, scope, body)
        messages = self._replicas.respond.remote(prefix, scope, body)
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
