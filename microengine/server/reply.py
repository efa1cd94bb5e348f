"""Runs a call's requests and sends their reply, whole or as events, until the client goes away."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Mapping

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..driver import Driver
from ..outputs import CompletionOutput, join_deltas
from ..request import Request
from .choices import ChoiceWriter, Json
from .protocol import Body


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class Reply(Response):
    def __init__(
        self, driver: Driver, model: str, body: Body, requests: list[Request], writer: type[ChoiceWriter]
    ) -> None:
        super().__init__()
        self._driver, self._body, self._requests = driver, body, requests
        self._writers = [writer(index, driver.core.inputs.tokenizer, body.stream) for index in range(len(requests))]
        self._head = {
            "id": f"{writer.id_prefix}-{uuid.uuid4().hex}",
            "object": writer.chunk_object if body.stream else writer.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A send that fails would tell too late: a long prefill or an unstreamed reply sends nothing for a while.
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_disconnect(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._driver.deltas(self._requests)) as deltas:
            if self._body.stream:
                headers = {"Cache-Control": "no-cache"}
                events = StreamingResponse(self._events(deltas), headers=headers, media_type="text/event-stream")
                with contextlib.suppress(OSError):  # how a server may report a closed connection
                    await events.stream_response(send)
            else:
                await (await self._whole(deltas))(scope, receive, send)

    async def _whole(self, deltas: AsyncGenerator[tuple[int, CompletionOutput], None]) -> Response:
        parts: list[list[CompletionOutput]] = [[] for _ in self._requests]
        async for index, delta in deltas:
            if delta.error is not None:
                return json_response(error_body(500, delta.error), 500)
            parts[index].append(delta)
        choices = [writer.write(join_deltas(part)) for writer, part in zip(self._writers, parts, strict=True)]
        return json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def _events(self, deltas: AsyncGenerator[tuple[int, CompletionOutput], None]) -> AsyncGenerator[bytes, None]:
        options = self._body.stream_options
        with_usage = options is not None and options.include_usage
        head = self._head | {"usage": None} if with_usage else self._head
        async for index, delta in deltas:
            if delta.error is not None:
                yield _event(error_body(500, delta.error))
                break
            if delta.text or delta.logprobs or delta.finish_reason:
                yield _event(head | {"choices": [self._writers[index].write(delta)]})
        else:
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        firsts = [request for request in self._requests if request.sampling.choice == 0]
        prompt = sum(request.prompt_length for request in firsts)
        completion = sum(len(request.sampling.output) for request in self._requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(request.num_cached for request in firsts)},
        }


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
