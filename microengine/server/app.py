"""The ASGI application: its routes, and what answers each."""

import contextlib
import functools
from datetime import UTC, datetime
from importlib import metadata

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..api.serving import ServingEngine
from ..kv_transfer.connector import RemoteConnector
from ..kv_transfer.messages import SCOPE_KEY
from ..startup.host import total_memory
from .control.routes import control_routes
from .errors import UnknownModelError
from .heap import HeapTrimmer
from .kv_transfer import Cluster, TransferMetrics, connect, producer_routes
from .metrics import Metrics
from .middleware import RefuseForeignOrigins, RequireKey
from .options import ServeOptions, find_control_folder
from .preprocessing import MAX_SMALL_BODY_BYTES, Capacity, preprocess
from .protocols import ENDPOINTS, Endpoint, error_response
from .reply import Reply
from .request_log import MAX_LOGGED_BODY, LogRequests
from .service.cost import Cost
from .service.generation import Generation
from .service.service import Service
from .transport import ReplyResponse, StreamingApp, read_body, while_wanted
from .wire import Json, json_response

_MAX_QUOTED_PATH = 100
_LEAST_REQUEST_BYTES = 384 << 20
_REQUESTS_IN_MEMORY = 64
_COSTLY_CALLS = 4  # of the largest kind, that the server holds at once


def create_app(
    engine: ServingEngine, model: str, options: ServeOptions, cluster: Cluster | None = None
) -> Starlette:
    """Builds the application. Clients call the model `model`, unless the options rename it."""
    served_name = options.served_model_name or model
    connector = connect(engine.internals, options, cluster)
    handlers = _Handlers(engine, served_name, options, connector)
    routes = [
        Route(path, functools.partial(handlers.post, endpoint), methods=["POST"])
        for path, endpoint in ENDPOINTS.items()
    ]
    routes += [
        Route("/", handlers.index),
        Route("/version", handlers.version),
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.model),
        Route("/health", handlers.health),
        Route("/metrics", handlers.metrics),
    ]
    if options.control_folder is not None:
        routes += control_routes(engine, served_name, find_control_folder(options.control_folder))
    if connector.producer:
        routes += producer_routes(connector.producer)
    return StreamingApp(
        routes=routes,
        middleware=_middleware(options),
        exception_handlers={HTTPException: _handle_error, Exception: _handle_error},
    )


def _middleware(options: ServeOptions) -> list[Middleware]:
    """Lists the middleware, outermost first."""
    middleware = [Middleware(LogRequests, options.enable_log_requests)]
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
    else:  # a key already keeps web pages out
        middleware.append(Middleware(RefuseForeignOrigins, options.allowed_origins))
    return middleware


async def _handle_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        # Clients take a bare 404 to mean that the model is unknown.
        paths = ", ".join(route.path_format for route in http.app.routes)
        asked = http.scope["path"][:_MAX_QUOTED_PATH]
        error = HTTPException(404, f"there is no route {asked!r}; the routes are {paths}")
    return error_response(http.scope, error)


class _Handlers:
    """Answers the requests of each route."""

    def __init__(
        self,
        engine: ServingEngine,
        model_name: str,
        options: ServeOptions,
        connector: RemoteConnector,
    ) -> None:
        self._engine = engine
        self._metrics = Metrics(engine, model_name)
        self._metrics.registry.register(TransferMetrics(connector, model_name))
        max_request_bytes = options.max_request_bytes or _default_request_bytes()
        self._service = Service(
            engine,
            model_name,
            observer=self._metrics.observe,
            max_request_bytes=max_request_bytes,
            connector=connector,
        )
        self._options = options
        self._trimmer = HeapTrimmer(engine.internals.threads)
        self._requests = Capacity(options.max_queued_requests, "requests")
        self._memory = Capacity(_COSTLY_CALLS * max_request_bytes, "bytes for costly requests")
        self._version = metadata.version("microengine")
        self._created = datetime.now(UTC).replace(microsecond=0)

    async def index(self, http: Request) -> Response:
        routes = [
            f"{'POST' if 'POST' in route.methods else 'GET'} {route.path_format}"
            for route in http.app.routes
        ]
        about = {"server": "microengine", "version": self._version}
        return json_response(about | {"models": self._service.models.names, "routes": routes})

    async def version(self, _: Request) -> Response:
        return json_response({"version": self._version})

    async def health(self, _: Request) -> Response:
        self._require_running()
        seconds = self._engine.core.seconds_in_step()
        if seconds > self._options.stall_timeout:
            raise HTTPException(503, f"the engine has been in one step for {seconds:.0f} seconds")
        return Response()

    async def metrics(self, _: Request) -> Response:
        content = prometheus_client.generate_latest(self._metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self, _: Request) -> Response:
        names = self._service.models.names
        cards = [self._model_card(name) for name in names]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": cards, **page})

    async def model(self, http: Request) -> Response:
        name = http.path_params["name"]
        try:
            self._service.check_model(name)
        except UnknownModelError as error:
            return error_response(http.scope, error)
        return json_response(self._model_card(name))

    async def post(self, endpoint: Endpoint, http: Request) -> Response:
        """Answers a call in any protocol."""
        try:
            self._require_running()
            answer = await self._read_call(endpoint, http)
            if not isinstance(answer, Reply):
                return json_response(answer)

            if params := http.scope.get(SCOPE_KEY):
                answer.generation.set_transfer(params, streamed=False)
                if params.do_remote_decode:
                    with self._hold(answer.generation):
                        return json_response(await answer.generation.prefill())

            held = self._hold(answer.generation)
            return ReplyResponse(answer, error_response=endpoint.error_response, on_end=held.close)
        except Exception as error:
            return endpoint.error_response(error)

    def _model_card(self, name: str) -> Json:
        """Describes the model with OpenAI's and vLLM's fields, and then with Anthropic's."""
        served_name = self._service.models.served_name
        return {
            "id": name,
            "object": "model",
            "created": int(self._created.timestamp()),
            "owned_by": "microengine",
            "parent": None if name == served_name else served_name,
            "max_model_len": self._engine.max_model_len,
            "type": "model",
            "display_name": name,
            "created_at": self._created.isoformat(),
            "lifecycle": "active",
        }

    async def _read_call(self, endpoint: Endpoint, http: Request) -> Reply | Json:
        """Reads the body, and has the endpoint check and tokenise it off the event loop."""
        self._requests.take(1)
        content = b""
        try:
            content = await read_body(http, self._options.max_body_bytes)
            if self._options.enable_log_requests:
                http.scope["state"]["body"] = content[:MAX_LOGGED_BODY]
            handling = preprocess(
                self._engine.internals.threads,
                content,
                functools.partial(endpoint.handle, self._service),
            )
            return await while_wanted(handling, http, self._require_running)
        finally:
            self._requests.release(1)
            if len(content) > MAX_SMALL_BODY_BYTES:
                self._trimmer.trim_soon()

    def _hold(self, generation: Generation) -> contextlib.ExitStack:
        """Counts a call against the server's limits, until the result is closed."""
        cost = generation.cost
        num_bytes = cost.sure_bytes if cost.is_high else 0  # an ordinary call is never refused
        with contextlib.ExitStack() as held:
            held.callback(self._trim_after, cost)
            self._requests.take(generation.num_choices)
            held.callback(self._requests.release, generation.num_choices)
            self._memory.take(num_bytes)
            held.callback(self._memory.release, num_bytes)
            return held.pop_all()

    def _trim_after(self, cost: Cost) -> None:
        if cost.is_high or cost.has_grammar:  # what a grammar takes is not known
            self._trimmer.trim_soon()

    def _require_running(self) -> None:
        if self._engine.core.stop_reason:
            raise HTTPException(503, "the engine has stopped")


def _default_request_bytes() -> int:
    return max(_LEAST_REQUEST_BYTES, total_memory() // _REQUESTS_IN_MEMORY)
