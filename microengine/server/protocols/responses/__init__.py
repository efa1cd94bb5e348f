"""OpenAI's Responses API, without its stored state: `POST /v1/responses`."""

from ...reply import Reply
from ...service.service import Service
from ..body import parse_body
from .reply import ResponsesReply
from .request import ResponsesBody, read_request


def handle(service: Service, raw: object) -> Reply:
    body = parse_body(raw, ResponsesBody)
    spec, tools = read_request(body)
    return ResponsesReply(service.chat(spec), body, tools)
