"""Anthropic's Messages API: `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from ....errors import InvalidInputError
from ...reply import Reply
from ...service.service import Service
from ...wire import Json
from ..body import parse_body
from .reply import MessagesReply, error_response
from .request import MessagesBody, read_request

__all__ = ["count_tokens", "error_response", "handle"]


def handle(service: Service, raw: object) -> Reply:
    body = parse_body(raw, MessagesBody)
    if body.max_tokens is None:
        raise InvalidInputError("max_tokens is required", "max_tokens")
    spec = read_request(body)
    return MessagesReply(service.chat(spec), streamed=body.stream)


def count_tokens(service: Service, raw: object) -> Json:
    body = parse_body(raw, MessagesBody)
    return {"input_tokens": len(service.chat_ids(read_request(body)))}
