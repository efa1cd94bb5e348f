"""Writes the parts that the replies of OpenAI's completions and chat APIs have in common."""

import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from ...outputs import TokenLogprob
from ...text.tokenizer import Tokenizer
from .. import wire
from ..core.events import Event
from ..core.generation import Generation
from ..reply import Reply
from ..wire import Json
from .openai_body import GenerationBody, StreamOptions

_LOGPROB_FLOOR = -9999.0  # JSON has no -inf


class ChoiceWriter(Protocol):
    """Writes the events of one choice, each as an entry of `choices`."""

    def write(self, event: Event) -> Json: ...


class OpenAIReply(Reply):
    """The envelope around the choices: an id, the model's name, and the usage."""

    end_of_stream = wire.END_OF_STREAM

    def __init__(
        self,
        generation: Generation,
        body: GenerationBody,
        writers: Sequence[ChoiceWriter],
        *,
        model_name: str,
        id_prefix: str,
        object_name: str,
    ) -> None:
        super().__init__(generation, streamed=body.stream)
        self._writers = writers
        self._stream_options = body.stream_options or StreamOptions()
        self._envelope: Json = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> Json:
        events = await self.generation.whole()
        choices = [self._writers[event.choice].write(event) for event in events]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncGenerator[bytes, None]:
        options = self._stream_options
        chunk = dict(self._envelope)  # filled in again for each event, once the last is encoded
        if options.include_usage:
            chunk["usage"] = None

        async with contextlib.aclosing(self.generation.stream()) as batches:
            async for events in batches:
                if options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                encoded = []
                for event in events:
                    chunk["choices"] = [self._writers[event.choice].write(event)]
                    encoded.append(wire.data_event(chunk))
                yield b"".join(encoded)

        if options.include_usage:
            yield wire.data_event(chunk | {"choices": [], "usage": self._usage()})

    def error_event(self, error: Exception) -> bytes:
        return wire.error_event(error)

    def _usage(self) -> Json:
        usage = self.generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def floored(logprob: float) -> float:
    """Returns a logprob that JSON can hold."""
    return max(_LOGPROB_FLOOR, logprob)


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """Returns a token's text. One that is not text by itself gets a name that tells it apart."""
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def prompt_logprobs_field(
    tokenizer: Tokenizer, entries: Sequence[TokenLogprob | None]
) -> list[Json | None]:
    """Writes vLLM's extra field. The prompt's first token has no logprob, so its entry is null."""
    return [None if entry is None else _candidates_by_id(tokenizer, entry) for entry in entries]


def _candidates_by_id(tokenizer: Tokenizer, entry: TokenLogprob) -> Json:
    ranks = {token_id: rank for rank, token_id in enumerate(entry.top_logprobs, start=1)}
    logprobs = {entry.token_id: entry.logprob} | entry.top_logprobs
    candidates = {}
    for token_id, logprob in logprobs.items():
        candidates[str(token_id)] = {
            "logprob": floored(logprob),
            "rank": ranks.get(token_id),
            "decoded_token": token_name(tokenizer, token_id),
        }
    return candidates
