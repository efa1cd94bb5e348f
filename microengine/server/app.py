"""The HTTP routes."""

import asyncio
import reprlib
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from ..driver import Driver
from ..errors import ContextLengthError, InvalidInputError
from ..request import Request
from .choices import ChatWriter, CompletionWriter
from .protocol import Body, ChatBody, CompletionBody, parse_body
from .reply import Reply, error_body, json_response

_COMPLETION_MAX_TOKENS = 16


class _UnknownModelError(InvalidInputError):
    pass


class _Routes:
    def __init__(self, driver: Driver, model: str) -> None:
        self._driver, self._model = driver, model
        self._inputs = driver.core.inputs
        self._started = int(time.time())

    async def health(self, _: HttpRequest) -> Response:
        self._require_running()
        return Response()

    async def models(self, _: HttpRequest) -> Response:
        card = {"id": self._model, "object": "model", "created": self._started, "owned_by": "microengine"}
        return json_response({"object": "list", "data": [card | {"max_model_len": self._inputs.max_model_len}]})

    # Parsing and tokenising leave the event loop, so that a long prompt holds up no stream.
    async def completions(self, http: HttpRequest) -> Response:
        return await asyncio.to_thread(self._complete, await http.body())

    async def chat_completions(self, http: HttpRequest) -> Response:
        return await asyncio.to_thread(self._chat, await http.body())

    def _complete(self, content: bytes) -> Reply:
        body = parse_body(content, CompletionBody)
        self._check(body)
        prompts = self._inputs.encode_all(body.prompt)
        requests = [request for _, ids in prompts for request in self._requests(body, ids, _COMPLETION_MAX_TOKENS)]
        return Reply(self._driver, self._model, body, requests, CompletionWriter)

    def _chat(self, content: bytes) -> Reply:
        body = parse_body(content, ChatBody)
        self._check(body)
        requests = self._requests(body, self._inputs.encode_chat(body.messages), None)
        return Reply(self._driver, self._model, body, requests, ChatWriter)

    def _require_running(self) -> None:
        if self._driver.core.closed:
            raise HTTPException(503, "the engine has stopped")

    def _check(self, body: Body) -> None:
        self._require_running()
        if body.model not in (None, self._model):
            raise _UnknownModelError(
                f"model {reprlib.repr(body.model)} is not served here; use {self._model!r}", "model"
            )

    def _requests(self, body: Body, ids: list[int], default_max_tokens: int | None) -> list[Request]:
        params = self._inputs.default_params.replace(**{"max_tokens": default_max_tokens} | body.sampling)
        limit = self._inputs.max_model_len
        if "max_tokens" in body.sampling and len(ids) + (params.max_tokens or 0) > limit:
            raise ContextLengthError(
                f"the prompt has {len(ids)} tokens and max_tokens is {params.max_tokens}, "
                f"but together they must fit in max_model_len={limit}",
                "max_tokens",
            )
        return self._inputs.requests(ids, params)


async def _error_response(_: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response(error_body(error.status_code, error.detail), error.status_code, error.headers)
    if isinstance(error, _UnknownModelError):
        return json_response(error_body(404, str(error), error.param, "model_not_found"), 404)
    if isinstance(error, InvalidInputError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return json_response(error_body(400, str(error), error.param, code), 400)
    if isinstance(error, ClientDisconnect):
        return json_response(error_body(400, "the body was cut short"), 400)
    return json_response(error_body(500, "internal error; see the server's log"), 500)


def create_app(driver: Driver, model: str) -> Starlette:
    routes = _Routes(driver, model)
    return Starlette(
        routes=[
            Route("/health", routes.health),
            Route("/v1/models", routes.models),
            Route("/v1/completions", routes.completions, methods=["POST"]),
            Route("/v1/chat/completions", routes.chat_completions, methods=["POST"]),
        ],
        exception_handlers=dict.fromkeys(
            [HTTPException, InvalidInputError, ClientDisconnect, Exception], _error_response
        ),
    )
