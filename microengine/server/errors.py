"""The server's errors, and what a client is told about each."""

import logging
from typing import NamedTuple

from starlette.exceptions import HTTPException

from ..errors import (
    ContextLengthError,
    EngineStoppedError,
    EngineUnavailableError,
    InvalidInputError,
    RequestFailedError,
)

_log = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"

_CODE_OF_STATUS = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class UnknownModelError(InvalidInputError):
    """The body names a model that is not served here."""


class Failure(NamedTuple):
    """What a client is told about an error, before a protocol gives it a shape."""

    status: int
    message: str
    param: str | None = None  # the field at fault
    code: str | None = None


def failure_of(error: Exception) -> Failure:
    """Classifies an error. An unexpected one is logged, and its text is kept from the client."""
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail, code=_CODE_OF_STATUS.get(error.status_code))
    if isinstance(error, UnknownModelError):
        return Failure(404, str(error), param=error.param, code="model_not_found")
    if isinstance(error, ContextLengthError):
        return Failure(400, str(error), param=error.param, code="context_length_exceeded")
    if isinstance(error, InvalidInputError):
        return Failure(400, str(error), param=error.param)
    if isinstance(error, EngineStoppedError | EngineUnavailableError):
        return Failure(503, str(error))
    if isinstance(error, RequestFailedError):
        return Failure(500, str(error))

    _log.error("a request failed", exc_info=error)
    return Failure(500, "internal error; see the log")
