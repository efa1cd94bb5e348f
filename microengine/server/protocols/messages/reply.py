"""Writes a generation as a message, and as the events that build one up."""

from starlette.responses import Response

from ....chat.literals import as_object
from ... import wire
from ...errors import Failure, failure_of
from ...service.generation import Generation
from ...wire import Json
from ..blocks import Block, BlockReply

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "repetition": "max_tokens",
    "tool_calls": "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_response(error: Exception) -> Response:
    return wire.error_response(error, _error_body)


def _error_body(failure: Failure) -> Json:
    general = "invalid_request_error" if failure.status < 500 else "api_error"
    message = failure.message
    if failure.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # clients look for these words
    details = {"type": _ERROR_TYPES.get(failure.status, general), "message": message}
    return {"type": "error", "error": details}


class MessagesReply(BlockReply):
    def __init__(self, generation: Generation, *, streamed: bool) -> None:
        super().__init__(generation, streamed=streamed)
        self._envelope: Json = {
            "id": wire.new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": generation.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def body(self) -> Json:
        content = [_content(block, block.text) for block in self.blocks]
        return self._envelope | self._ending() | {"content": content, "usage": self._usage()}

    def reply_started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._envelope | {"usage": self._usage()}}]

    def block_started(self, block: Block) -> list[Json]:
        content = _content(block, "")
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def block_grew(self, block: Block, part: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: part})]

    def block_ended(self, block: Block) -> list[Json]:
        events = []
        if block.kind == "reasoning":
            events.append(
                _delta(block, {"type": "signature_delta", "signature": _signature(block)})
            )
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def reply_ended(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def error_event(self, error: Exception) -> bytes:
        return wire.named_event(_error_body(failure_of(error)))

    def _ending(self) -> Json:
        last = self.last_event
        if isinstance(last.stop_reason, str) and last.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": _STOP_REASONS[str(last.finish_reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        """In this API, the tokens that were found in the cache are no part of `input_tokens`."""
        usage = self.generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(block)}
    return {
        "type": "tool_use",
        "id": f"toolu{block.id}",
        "name": block.name,
        "input": as_object(text),
    }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _signature(block: Block) -> str:
    """Clients drop reasoning that has none. It is never checked."""
    return f"unsigned{block.id}"
