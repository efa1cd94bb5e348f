"""The HTTP routes."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..engine.thread import Driver
from . import responses
from .api import Api
from .call import Call
from .metrics import Metrics
from .middleware import LogRequests, RequireKey
from .options import ServeOptions
from .protocol import Json, decode_json
from .responses import Reply
from .wire import error_response, json_response

_SMALL_BODY = 1 << 15
_MEDIA = re.compile(rb'_url"|"input_audio"')


class _Routes:
    def __init__(self, api: Api, options: ServeOptions) -> None:
        self._api, self._options, self._core = api, options, api.driver.core
        self._metrics = Metrics(self._core, api.model)
        api.driver.observe = self._metrics.observe
        self._started = int(time.time())
        self._load = 0  # calls being read or checked, and choices being answered
        # Large bodies queue for a thread of their own, so that they hold up neither streams nor small requests.
        self._for_large, self._for_small = (
            ThreadPoolExecutor(1, "large-body"),
            ThreadPoolExecutor(4, "small-body"),
        )

    async def health(self, _: Request) -> Response:
        self._require_running()
        return Response()

    async def metrics(self, _: Request) -> Response:
        content = prometheus_client.generate_latest(self._metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self, _: Request) -> Response:
        card = {
            "id": self._api.model,
            "object": "model",
            "created": self._started,
            "owned_by": "microengine",
        }
        return json_response(
            {"object": "list", "data": [card | {"max_model_len": self._api.inputs.max_model_len}]}
        )

    def post(
        self, handle: Callable[[Any], Call | Json]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def route(http: Request) -> Response:
            try:
                self._require_running()
                self._take_room(1)
                try:
                    content = await self._read(http)
                    pool = (
                        self._for_small
                        if len(content) <= _SMALL_BODY and not _MEDIA.search(content)
                        else self._for_large
                    )
                    result = await asyncio.get_running_loop().run_in_executor(
                        pool, lambda: handle(decode_json(content))
                    )
                finally:
                    self._give_room(1)
                if not isinstance(result, Call):
                    return json_response(result)
                self._take_room(count := len(result.requests))
                return Reply(result, lambda: self._give_room(count))
            except Exception as error:
                return error_response(error)

        return route

    def _require_running(self) -> None:
        if self._core.stopped:
            raise HTTPException(503, "the engine has stopped")

    def _take_room(self, count: int) -> None:
        """An idle server takes any call, or one with more choices than the limit could never run."""
        if self._load and self._load + count > self._options.max_queued_requests:
            message = f"the server holds its limit of {self._options.max_queued_requests} requests"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._load += count

    def _give_room(self, count: int) -> None:
        self._load -= count

    async def _read(self, http: Request) -> bytes:
        limit, content = self._options.max_body_bytes, bytearray()
        too_large = HTTPException(413, f"the body is limited to {limit} bytes")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(responses.PATIENCE_SECONDS):
                async for chunk in http.stream():
                    if len(content) + len(chunk) > limit:
                        raise too_large
                    content += chunk
        except TimeoutError:
            raise HTTPException(
                408, f"the body did not arrive in {responses.PATIENCE_SECONDS:g} seconds"
            ) from None
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut short") from None
        return bytes(content)


async def _handle_error(_: Request, error: Exception) -> Response:
    return error_response(error)


def create_app(driver: Driver, model: str, options: ServeOptions) -> Starlette:
    api = Api(driver, options.served_model_name or model)
    routes, middleware = _Routes(api, options), [Middleware(LogRequests)]
    if options.allowed_origins:  # outside the key check, since a browser's preflight carries no key
        anything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        middleware.append(
            Middleware(CORSMiddleware, allow_origins=options.allowed_origins, **anything)  # type: ignore[arg-type]
        )
    if options.api_key is not None:
        middleware.append(Middleware(RequireKey, options.api_key))
    posts = {
        "/v1/completions": routes.post(api.completion),
        "/v1/chat/completions": routes.post(api.chat),
        "/tokenize": routes.post(api.tokenize),
        "/detokenize": routes.post(api.detokenize),
    }
    return Starlette(
        routes=[
            *(Route(path, route, methods=["POST"]) for path, route in posts.items()),
            Route("/v1/models", routes.models),
            Route("/health", routes.health),
            Route("/metrics", routes.metrics),
        ],
        middleware=middleware,
        exception_handlers={HTTPException: _handle_error, Exception: _handle_error},
    )
