"""How JSON, events and errors are written. It imports no torch, so that a proxy can use it."""

import logging
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..errors import ContextLengthError, InvalidInputError
from .protocol import Json

_log = logging.getLogger(__name__)

END_OF_STREAM = b"data: [DONE]\n\n"


class UnknownModelError(InvalidInputError):
    pass


class RequestFailedError(RuntimeError):
    """A request that was valid could not be finished."""


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def describe_error(error: Exception) -> tuple[int, Json]:
    """The status, and what goes under "error"."""
    status, message, param, code = 500, str(error), None, None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    elif isinstance(error, UnknownModelError):
        status, param, code = 404, error.param, "model_not_found"
    elif isinstance(error, InvalidInputError):
        status, param = 400, error.param
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    elif not isinstance(error, RequestFailedError):
        _log.error("a request failed", exc_info=error)
        message = "internal error; see the log"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": param, "code": code}


def error_response(error: Exception) -> Response:
    status, details = describe_error(error)
    return json_response(
        {"error": details}, status, error.headers if isinstance(error, HTTPException) else None
    )


def event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def error_event(error: Exception) -> bytes:
    return event({"error": describe_error(error)[1]})
