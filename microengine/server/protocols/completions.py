"""OpenAI's completions API: `POST /v1/completions`."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...outputs import TokenLogprob
from ...text.tokenizer import Tokenizer
from ..reply import Reply
from ..service.events import Event
from ..service.service import Service
from ..service.specs import CompletionSpec
from ..wire import Json
from .body import parse_body
from .openai_body import GenerationBody
from .openai_reply import Namer, OpenAIReply, PromptLogprobsField, floored, namer_for, token_name

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    echo: bool = False
    add_special_tokens: bool = True


def handle(service: Service, raw: object) -> Reply:
    body = parse_body(raw, CompletionBody)
    spec = _spec(body)
    generation = service.complete(spec)

    tokenizer = service.inputs.tokenizer
    name_of = namer_for(body, tokenizer)
    writers = []
    for prompt in generation.prompts:
        echo = None
        if body.echo:
            text = prompt.text or tokenizer.decode(prompt.token_ids)
            echo = _Echo(text=text, first_token_id=prompt.token_ids[0])
        scores = PromptLogprobsField(tokenizer)
        prompt_ids = None
        if body.return_token_ids:
            prompt_ids = msgspec.Raw(msgspec.json.encode(prompt.token_ids))
        for _ in range(generation.choices_per_prompt):
            writers.append(_ChoiceWriter(tokenizer, name_of, echo, prompt_ids, scores))

    return OpenAIReply(
        generation,
        body,
        writers,
        model_name=generation.model_name,
        id_prefix="cmpl",
        object_name="text_completion",
    )


def _spec(body: CompletionBody) -> CompletionSpec:
    sampling = body.sampling_options()
    if body.echo and "logprobs" in sampling:
        sampling["prompt_logprobs"] = sampling["logprobs"]
    return CompletionSpec(
        model=body.model,
        prompts=body.prompt,
        sampling=sampling,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        add_special_tokens=body.add_special_tokens,
        streamed=body.stream,
        returns_ids=body.return_token_ids,
        kv_transfer=body.kv_transfer_params,
        keeps_last=body.truncate_prompt_tokens,
        field_names=body.field_names(),
    )


class _Logprobs(msgspec.Struct):
    """A choice's `logprobs`: four lists, with an entry in each for every token."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[msgspec.Raw | None] = []
    text_offset: list[int] = []


class _Echo(msgspec.Struct):
    """A prompt that is to be repeated before each of its completions."""

    text: str
    first_token_id: int  # it has no logprob to carry its id
    # The first choice to be written leaves these for the others.
    logprobs: _Logprobs | None = None
    decoder_state: tuple[bytes, int] = (b"", 0)


class _ChoiceWriter:
    """Writes the events of one choice as text, and keeps count of where each token begins."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        name_of: Namer,
        echo: _Echo | None,
        prompt_ids: msgspec.Raw | None,
        scores: PromptLogprobsField,
    ) -> None:
        self._scores = scores
        self._tokenizer = tokenizer
        self._name_of = name_of
        self._echo = echo  # None once it has been written
        self._prompt_ids = prompt_ids  # likewise
        self._text_offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, event: Event) -> Json:
        echo = self._echo
        self._echo = None

        choice: Json = {
            "index": event.choice,
            "finish_reason": event.finish_reason,
            "stop_reason": event.stop_reason,
            "text": event.text,
            "logprobs": None,
        }
        if echo is not None:
            choice["text"] = echo.text + event.text
        if self._prompt_ids is not None:
            choice["prompt_token_ids"] = self._prompt_ids
            self._prompt_ids = None
        if event.token_ids is not None:
            choice["token_ids"] = event.token_ids

        prompt_logprobs = event.prompt_logprobs
        if event.logprobs is not None:
            logprobs = _Logprobs()
            if echo is not None:
                logprobs = self._echoed(echo, prompt_logprobs or ())
                prompt_logprobs = None  # so that they are not sent twice
            self._add_completion(logprobs, event.logprobs)
            choice["logprobs"] = logprobs

        if prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._scores.of(prompt_logprobs)
        return choice

    def _echoed(self, echo: _Echo, entries: Sequence[TokenLogprob | None]) -> _Logprobs:
        """Returns a copy of the prompt's logprobs, and moves past its text."""
        if echo.logprobs is None:
            echo.logprobs = _Logprobs()
            self._add_prompt(echo.logprobs, echo, entries)
            echo.decoder_state = self._decoder.getstate()
        self._decoder.setstate(echo.decoder_state)
        self._text_offset = len(echo.text)
        return _Logprobs(*map(list.copy, msgspec.structs.astuple(echo.logprobs)))

    def _add_prompt(
        self, logprobs: _Logprobs, echo: _Echo, entries: Sequence[TokenLogprob | None]
    ) -> None:
        for entry in entries:
            token_id = echo.first_token_id if entry is None else entry.token_id
            self._add_token(logprobs, token_id, entry, min(self._text_offset, len(echo.text)))

            # The text lacks what the tokenizer added: a special token, or a space before a word.
            name = token_name(self._tokenizer, token_id)
            if name.startswith(" ") and not echo.text.startswith(" ", self._text_offset):
                self._text_offset -= 1
            is_written = echo.text.startswith(name, self._text_offset)
            if is_written or token_id not in self._tokenizer.special_tokens:
                self._advance_past(token_id)

    def _add_completion(self, logprobs: _Logprobs, entries: Sequence[TokenLogprob]) -> None:
        for entry in entries:
            self._add_token(logprobs, entry.token_id, entry, self._text_offset)
            if entry.token_id not in self._tokenizer.special_tokens:
                self._advance_past(entry.token_id)

    def _add_token(
        self, logprobs: _Logprobs, token_id: int, entry: TokenLogprob | None, offset: int
    ) -> None:
        logprobs.tokens.append(self._name_of(token_id))
        logprobs.text_offset.append(offset)
        if entry is None:
            logprobs.token_logprobs.append(None)
            logprobs.top_logprobs.append(None)
            return

        candidates = entry.top_logprobs | {token_id: entry.logprob}
        top = {
            self._name_of(candidate): floored(logprob) for candidate, logprob in candidates.items()
        }
        logprobs.token_logprobs.append(floored(entry.logprob))
        logprobs.top_logprobs.append(msgspec.Raw(msgspec.json.encode(top)))

    def _advance_past(self, token_id: int) -> None:
        self._text_offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
