"""The protocols that the server speaks. Each is a module or a folder, and rows of `ENDPOINTS`."""

from collections.abc import Callable
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Scope

from .. import wire
from ..reply import Reply
from ..service.service import Service
from . import chat, completions, messages, responses, tokenize


class Endpoint(NamedTuple):
    """What answers a POST to one path."""

    # Takes the decoded body, and returns either a reply to run or the answer itself. It is called
    # off the event loop.
    handle: Callable[[Service, object], Reply | wire.Json]
    error_response: Callable[[Exception], Response] = wire.error_response


ENDPOINTS = {
    "/v1/completions": Endpoint(completions.handle),
    "/v1/chat/completions": Endpoint(chat.handle),
    "/v1/responses": Endpoint(responses.handle),
    "/v1/messages": Endpoint(messages.handle, messages.error_response),
    "/v1/messages/count_tokens": Endpoint(messages.count_tokens, messages.error_response),
    "/tokenize": Endpoint(tokenize.tokenize),
    "/detokenize": Endpoint(tokenize.detokenize),
}


def error_response(scope: Scope, error: Exception) -> Response:
    """Answers with an error that arose outside any endpoint, in the shape that the client reads."""
    if scope["path"] in ENDPOINTS:
        return ENDPOINTS[scope["path"]].error_response(error)
    if b"anthropic-version" in dict(scope["headers"]):
        return messages.error_response(error)
    return wire.error_response(error)
