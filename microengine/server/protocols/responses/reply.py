"""Writes a generation as a response, and as the events that build one up."""

import itertools
import time

from ....chat.literals import as_object, is_whole
from ...errors import failure_of
from ...service.generation import Generation
from ...wire import Json, new_id
from ..blocks import Block, BlockReply
from .request import CUSTOM_INPUT, ClientTool, ResponsesBody

_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "text": "response.output_text"}
_ARGUMENTS_EVENT = "response.function_call_arguments"
_INPUT_EVENT = "response.custom_tool_call_input"

_CUT_SHORT = ("length", "repetition")


class ResponsesReply(BlockReply):
    def __init__(
        self,
        generation: Generation,
        body: ResponsesBody,
        tools: dict[str, ClientTool],
    ) -> None:
        super().__init__(generation, streamed=body.stream)
        self._tools = tools
        self._sequence_numbers = itertools.count()
        params = generation.params
        self._envelope: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "store": False,
        }

    def body(self) -> Json:
        usage = self.generation.usage()
        response = self._envelope | {
            "status": "completed",
            "output": [self._ended_item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": usage.prompt_tokens - usage.cached_tokens,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self.last_event.finish_reason in _CUT_SHORT:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def reply_started(self) -> list[Json]:
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": self._envelope} for kind in kinds]

    def block_started(self, block: Block) -> list[Json]:
        item = self._item(block, None) | {"status": "in_progress"}
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            events.append(self._event("response.content_part.added", block, part=_part(block, "")))
        return events

    def block_grew(self, block: Block, part: str) -> list[Json]:
        if block.kind != "call":
            return [self._event(f"{_TEXT_EVENTS[block.kind]}.delta", block, delta=part)]
        if self._tools[block.name].is_custom:
            return []  # its input is sent when the JSON around it has ended
        return [self._event(f"{_ARGUMENTS_EVENT}.delta", block, delta=part)]

    def block_ended(self, block: Block) -> list[Json]:
        item = self._ended_item(block)
        if block.kind != "call":
            events = [
                self._event(f"{_TEXT_EVENTS[block.kind]}.done", block, text=block.text),
                self._event("response.content_part.done", block, part=item["content"][0]),
            ]
        elif "input" in item:
            events = [
                self._event(f"{_INPUT_EVENT}.delta", block, delta=item["input"]),
                self._event(f"{_INPUT_EVENT}.done", block, input=item["input"]),
            ]
        else:
            ending = {"name": item["name"], "arguments": item["arguments"]}
            events = [self._event(f"{_ARGUMENTS_EVENT}.done", block, **ending)]
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        return [*events, done]

    def reply_ended(self) -> list[Json]:
        response = self.body()
        return [{"type": f"response.{response['status']}", "response": response}]

    def error_event(self, error: Exception) -> bytes:
        failure = failure_of(error)
        code = "invalid_prompt" if failure.status < 500 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": failure.message}}
        return self.encode([{"type": "response.failed", "response": self._envelope | failed}])

    def encode(self, events: list[Json]) -> bytes:
        numbered = [event | {"sequence_number": next(self._sequence_numbers)} for event in events]
        return super().encode(numbered)

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith(_TEXT_EVENTS["text"]):
            event["logprobs"] = []
        return event | fields

    def _item_id(self, block: Block) -> str:
        return {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind] + block.id

    def _ended_item(self, block: Block) -> Json:
        if block.kind == "call":
            is_cut = not is_whole(block.text)
        else:
            is_cut = block is self.blocks[-1] and self.last_event.finish_reason in _CUT_SHORT
        return self._item(block, block.text) | {"status": "incomplete" if is_cut else "completed"}

    def _item(self, block: Block, text: str | None) -> Json:
        """Returns a block's item. `text` is None for one that has only begun."""
        item: Json = {"id": self._item_id(block)}
        content = [] if text is None else [_part(block, text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}

        tool = self._tools[block.name]
        item |= {"call_id": f"call{block.id}", "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if not tool.is_custom:
            return item | {"type": "function_call", "arguments": text or ""}
        given = as_object(text or "").get(CUSTOM_INPUT)
        return item | {
            "type": "custom_tool_call",
            "input": given if isinstance(given, str) else text or "",
        }


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
