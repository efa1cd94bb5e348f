"""The ASGI application: its routes, and the limit on how much work it holds."""

import asyncio
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..engine.serving import ServingEngine
from .core.service import Service
from .errors import UnknownModelError
from .metrics import Metrics
from .middleware import LogRequests, RequireKey
from .options import ServeOptions
from .protocols import ENDPOINTS, Endpoint, error_response
from .reply import Reply
from .transport import ReplyResponse, StreamingApp, read_body
from .wire import Json, decode_json, json_response

_MAX_SMALL_BODY_BYTES = 32 * 1024
_SMALL_BODY_THREADS = 4
_MAX_QUOTED_PATH = 100
_MEDIA_FIELD = re.compile(rb'_url"|"input_audio"|"source"')


def create_app(engine: ServingEngine, model: str, options: ServeOptions) -> Starlette:
    """Builds the application. Clients call the model `model`, unless the options rename it."""
    handlers = _Handlers(engine, options.served_model_name or model, options)
    routes = [
        Route(path, functools.partial(handlers.post, endpoint), methods=["POST"])
        for path, endpoint in ENDPOINTS.items()
    ]
    routes += [
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.model),
        Route("/health", handlers.health),
        Route("/metrics", handlers.metrics),
    ]
    return StreamingApp(
        routes=routes,
        middleware=_middleware(options),
        exception_handlers={HTTPException: _handle_error, Exception: _handle_error},
    )


def _middleware(options: ServeOptions) -> list[Middleware]:
    """Lists the middleware, outermost first."""
    middleware = [Middleware(LogRequests)]
    # CORS goes outside the key check, since a browser's preflight carries no key.
    if options.allowed_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
        middleware.append(cors)
    if options.api_key is not None:
        middleware.append(Middleware(RequireKey, options.api_key))
    return middleware


async def _handle_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        # Clients take a bare 404 to mean that the model is unknown.
        paths = ", ".join(route.path_format for route in http.app.routes)
        asked = http.scope["path"][:_MAX_QUOTED_PATH]
        error = HTTPException(404, f"there is no route {asked!r}; the routes are {paths}")
    return error_response(http.scope, error)


class _Capacity:
    """Counts the work that the server holds: calls being read or checked, and running choices."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0

    def take(self, count: int) -> None:
        # An idle server takes any call, or one with more choices than the limit could never run.
        if self._held and self._held + count > self._limit:
            message = f"the server holds its limit of {self._limit} requests"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._held += count

    def release(self, count: int) -> None:
        self._held -= count


class _Handlers:
    """Answers the requests of each route."""

    def __init__(self, engine: ServingEngine, model_name: str, options: ServeOptions) -> None:
        self._engine = engine
        self._metrics = Metrics(engine, model_name)
        self._service = Service(engine, model_name, observer=self._metrics.observe)
        self._capacity = _Capacity(options.max_queued_requests)
        self._max_body_bytes = options.max_body_bytes
        self._created = datetime.now(UTC).replace(microsecond=0)

        # Large bodies queue for a thread of their own, so that they hold up neither streams nor
        # small requests.
        self._large_body_pool = ThreadPoolExecutor(1, "large-body")
        self._small_body_pool = ThreadPoolExecutor(_SMALL_BODY_THREADS, "small-body")

    async def health(self, _: Request) -> Response:
        self._require_running()
        return Response()

    async def metrics(self, _: Request) -> Response:
        content = prometheus_client.generate_latest(self._metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self, _: Request) -> Response:
        name = self._service.model_name
        page = {"has_more": False, "first_id": name, "last_id": name}
        return json_response({"object": "list", "data": [self._model_card()], **page})

    async def model(self, http: Request) -> Response:
        try:
            self._service.check_model(http.path_params["name"])
        except UnknownModelError as error:
            return error_response(http.scope, error)
        return json_response(self._model_card())

    async def post(self, endpoint: Endpoint, http: Request) -> Response:
        """Answers a call in any protocol."""
        try:
            self._require_running()
            answer = await self._read_call(endpoint, http)
            if not isinstance(answer, Reply):
                return json_response(answer)

            num_choices = answer.generation.num_choices
            self._capacity.take(num_choices)
            return ReplyResponse(
                answer,
                error_response=endpoint.error_response,
                on_end=functools.partial(self._capacity.release, num_choices),
            )
        except Exception as error:
            return endpoint.error_response(error)

    def _model_card(self) -> Json:
        """Describes the model with OpenAI's and vLLM's fields, and then with Anthropic's."""
        return {
            "id": self._service.model_name,
            "object": "model",
            "created": int(self._created.timestamp()),
            "owned_by": "microengine",
            "max_model_len": self._engine.max_model_len,
            "type": "model",
            "display_name": self._service.model_name,
            "created_at": self._created.isoformat(),
            "lifecycle": "active",
        }

    async def _read_call(self, endpoint: Endpoint, http: Request) -> Reply | Json:
        """Reads the body, and has the endpoint check and tokenise it off the event loop."""
        self._capacity.take(1)
        try:
            content = await read_body(http, self._max_body_bytes)
            loop = asyncio.get_running_loop()
            pool = self._pool_for(content)
            return await loop.run_in_executor(pool, self._handle, endpoint, content)
        finally:
            self._capacity.release(1)

    def _handle(self, endpoint: Endpoint, content: bytes) -> Reply | Json:
        return endpoint.handle(self._service, decode_json(content))

    def _pool_for(self, content: bytes) -> ThreadPoolExecutor:
        if len(content) > _MAX_SMALL_BODY_BYTES or _MEDIA_FIELD.search(content):
            return self._large_body_pool
        return self._small_body_pool

    def _require_running(self) -> None:
        if self._engine.stopped:
            raise HTTPException(503, "the engine has stopped")
