"""Writes the parts that the replies of OpenAI's completions and chat APIs have in common."""

import functools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from ...outputs import TokenLogprob
from ...text.tokenizer import Tokenizer
from .. import wire
from ..chunked import in_chunks, stream_in_chunks
from ..reply import Reply, Write
from ..service.events import Event
from ..service.generation import Generation
from ..wire import Json
from .openai_body import GenerationBody, StreamOptions

_LOGPROB_FLOOR = -9999.0  # JSON has no -inf
_PLACEHOLDER = "\0"  # stands for the text in a template

Namer = Callable[[int], str]  # gives a token's name in logprobs


class ChoiceWriter(Protocol):
    """Writes the events of one choice, each as an entry of `choices`.

    After a choice's first event, those that are only text must differ in nothing but that text,
    and leave the writer as it was: a stream writes them from a template.
    """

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
        opening: Json | None = None,
    ) -> None:
        """`opening` holds further fields for the reply, or for a stream's first event."""
        super().__init__(generation, streamed=body.stream)
        self._writers = writers
        self._opening = opening or {}
        self._stream_options = body.stream_options or StreamOptions()
        self._templates: dict[int, list[bytes]] = {}  # by choice, once its first event is written
        self._names: Json = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": model_name,
        }

    @functools.cached_property
    def _envelope(self) -> Json:
        return self._names | {"system_fingerprint": self.generation.fingerprint()}

    async def whole(self) -> Json:
        choices: list[Json] = []
        async for written in in_chunks(
            self.generation, await self.generation.whole(), self._write_choices
        ):
            choices += written
        reply = self._envelope | self._opening | {"choices": choices, "usage": self._usage()}
        if self.generation.offered:
            reply["kv_transfer_params"] = self.generation.offered
        return reply

    async def stream(self, write: Write) -> None:
        params = self.generation.params
        if params.logprobs is None and params.prompt_logprobs is None:
            await self.generation.stream(lambda events: write(self._encode_all(events)))
        else:
            await stream_in_chunks(self.generation, self._encode_all, write)
        if self._stream_options.include_usage:
            write(wire.data_event(self._envelope | {"usage": self._usage(), "choices": []}))

    def error_event(self, error: Exception) -> bytes:
        return wire.error_event(error)

    def _write_choices(self, events: list[Event]) -> list[Json]:
        choices = [self._writers[event.choice].write(event) for event in events]
        for choice in choices:
            if choice["logprobs"] is not None:  # as JSON, they take a fraction of the memory
                choice["logprobs"] = msgspec.Raw(msgspec.json.encode(choice["logprobs"]))
        return choices

    def _encode_all(self, events: list[Event]) -> bytes:
        return b"".join(map(self._encode, events))

    def _encode(self, event: Event) -> bytes:
        template = self._templates.get(event.choice)
        if template is not None and event.is_only_text():
            return msgspec.json.encode(event.text).join(template)

        encoded = self._encode_in_full(event)
        if template is None and not self._stream_options.continuous_usage_stats:
            self._templates[event.choice] = self._template(event.choice)
        return encoded

    def _encode_in_full(self, event: Event) -> bytes:
        chunk = self._envelope | self._opening
        self._opening = {}
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        chunk["choices"] = [self._writers[event.choice].write(event)]
        return wire.data_event(chunk)

    def _template(self, choice: int) -> list[bytes]:
        """Returns the bytes that go before and after the text, in an event that is only text."""
        event = Event(
            choice=choice,
            text=_PLACEHOLDER,
            logprobs=None,
            prompt_logprobs=None,
            finish_reason=None,
            stop_reason=None,
        )
        return self._encode_in_full(event).rsplit(msgspec.json.encode(_PLACEHOLDER), maxsplit=1)

    def _usage(self) -> Json:
        usage = self.generation.usage()
        details = {"reasoning_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else {}
        if usage.predicted:
            details["accepted_prediction_tokens"] = usage.predicted[0]
            details["rejected_prediction_tokens"] = usage.predicted[1]
        return {
            **({"completion_tokens_details": details} if details else {}),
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
        return data.decode() or _id_name(token_id)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def namer_for(body: GenerationBody, tokenizer: Tokenizer) -> Namer:
    if body.return_tokens_as_token_ids:
        return _id_name
    return functools.partial(token_name, tokenizer)


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


class PromptLogprobsField:
    """Writes vLLM's extra field for one prompt, once for all its choices."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._written: msgspec.Raw | None = None

    def of(self, entries: Sequence[TokenLogprob | None]) -> msgspec.Raw:
        """The prompt's first token has no logprob, so its entry is null."""
        if self._written is None:
            written = bytearray(b"[")  # one buffer, since it can take tens of megabytes
            for index, entry in enumerate(entries):
                written += b"," if index else b""
                written += msgspec.json.encode(entry and _candidates_by_id(self._tokenizer, entry))
            written += b"]"
            self._written = msgspec.Raw(written)
        return self._written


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
