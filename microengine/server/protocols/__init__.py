"""The protocols that the server speaks. Each is one module here, and a row of `ENDPOINTS`."""

from collections.abc import Callable
from typing import NamedTuple

from starlette.responses import Response

from .. import wire
from ..core.service import Service
from ..reply import Reply
from . import chat, completions, tokenize


class Endpoint(NamedTuple):
    """What answers a POST to one path."""

    # Takes the decoded body, and returns either a reply to run or the answer itself. It is called
    # off the event loop.
    handle: Callable[[Service, object], Reply | wire.Json]
    error_response: Callable[[Exception], Response] = wire.error_response


ENDPOINTS = {
    "/v1/completions": Endpoint(completions.handle),
    "/v1/chat/completions": Endpoint(chat.handle),
    "/tokenize": Endpoint(tokenize.tokenize),
    "/detokenize": Endpoint(tokenize.detokenize),
}
