"""Checks what a caller sends, and makes requests of it. Nothing invalid gets past here."""

import json
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..chat.encoder import ChatOptions, RenderedChat
from ..chat.grammar import reply_grammar
from ..chat.messages import Medium, Message
from ..chat.parser import Expectation
from ..chat.reply import ReplyPlan, ReplyReader
from ..errors import ContextLengthError, InvalidInputError, ModelLoadError
from ..models.checkpoint import Checkpoint
from ..sampling.grammar import Grammar, GrammarCompiler, grammar_of
from ..sampling.masks import Masks
from ..sampling.params import SamplingParams
from ..sampling.state import SamplingState
from ..sampling.token_ids import as_list, check_ids, token_ids
from ..scheduler.sequence import Media
from ..text.tokenizer import require_unicode
from ..worker.startup import Started
from .request import Request

Prompt = str | Sequence[int]
Conversation = Sequence[Message]


class EncodedPrompt(NamedTuple):
    text: str | None  # None if it was given as ids or as messages
    token_ids: list[int]


class _ChatIds(list[int]):
    """A conversation's token ids, with the embeddings of its media and the plan of its replies."""

    def __init__(self, ids: list[int], media: Media | None, plan: ReplyPlan | None) -> None:
        super().__init__(ids)
        self.media = media
        self.plan = plan


class Inputs:
    """Tokenises prompts and conversations for one engine. Any thread may use it."""

    def __init__(self, started: Started, block_size: int) -> None:
        checkpoint = started.checkpoint
        self.tokenizer = started.tokenizer
        self.chat = started.chat
        self.media = started.media
        self.vocab_size = checkpoint.vocab_size
        self.max_model_len = started.limits.max_model_len
        self.default_params = _default_params(checkpoint)

        self._pool_tokens = started.limits.num_kv_blocks * block_size
        self._num_drawable = min(self.tokenizer.num_tokens, self.vocab_size)
        self._eos_token_ids = checkpoint.eos_token_ids
        if self.tokenizer.eos_token_id is not None:
            self._eos_token_ids |= {self.tokenizer.eos_token_id}
        self._grammars = GrammarCompiler(self.tokenizer, self._num_drawable, self._eos_token_ids)

    def close(self) -> None:
        """Frees the media encoders' weights."""
        self.media = None

    def encode(
        self, prompt: Prompt, field: str = "prompt", *, add_special_tokens: bool = True
    ) -> list[int]:
        """Returns the ids of a text, or checks a list of ids. Errors call it `field`."""
        given = as_list(prompt)
        if not isinstance(given, str | list):
            message = f"{field} must be text or a list of token ids, got {reprlib.repr(given)}"
            raise InvalidInputError(message, "prompt")
        if given and isinstance(given, str):
            given = self.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        return self._checked(given, field, "prompt")

    def encode_all(
        self, prompts: Prompt | Sequence[Prompt], *, add_special_tokens: bool = True
    ) -> list[EncodedPrompt]:
        """Encodes one prompt or a list of them. A list of numbers is one prompt."""
        listed = as_list(prompts)
        if not _is_list_of_prompts(listed):
            listed = [listed]
        encoded = []
        for index, prompt in enumerate(listed):
            field = "prompt" if len(listed) == 1 else f"prompt {index}"
            ids = self.encode(prompt, field, add_special_tokens=add_special_tokens)
            encoded.append(EncodedPrompt(prompt if isinstance(prompt, str) else None, ids))
        return encoded

    def encode_chat(self, messages: Conversation, options: ChatOptions | None = None) -> list[int]:
        """Returns the ids of a conversation under the chat template, and encodes its media.

        Without `options`, its replies are not split into reasoning, text and calls.
        """
        given = options or ChatOptions()
        media: list[Medium] | None = [] if self.media else None
        rendered = self.chat.render(messages, given, media)
        plan = ReplyPlan(rendered, options, self.chat.marker_ids) if options else None
        ids, inputs = self._tokenize_chat(rendered, media, given)
        field = "the conversation, with its media," if media else "the conversation"
        ids = self._checked(ids, field, "messages")
        embeddings = None
        if self.media and media:
            embeddings = self.media.encode(ids, inputs)
        return _ChatIds(ids, embeddings, plan)

    def chat_ids(self, messages: Conversation, options: ChatOptions) -> list[int]:
        """Returns only the ids of a conversation, which need not fit the context."""
        media: list[Medium] | None = [] if self.media else None
        ids, _ = self._tokenize_chat(self.chat.render(messages, options, media), media, options)
        return ids

    def _tokenize_chat(
        self, rendered: RenderedChat, media: list[Medium] | None, options: ChatOptions
    ) -> tuple[list[int], dict[str, Any]]:
        """Returns the ids, and the inputs of the media's encoders."""
        if self.media is None or not media:
            adds = options.add_special_tokens
            return self.chat.tokenize(rendered.text, rendered.has_stand_ins, adds), {}
        if options.add_special_tokens:
            raise InvalidInputError("add_special_tokens cannot go with media", "add_special_tokens")

        inputs = self.media.process(rendered.text, self.media.decode(media))
        ids = inputs["input_ids"][0].tolist()
        if rendered.has_stand_ins:  # the processor's tokenizer does not know them
            text = self.tokenizer.decode(ids)
            ids = self.chat.tokenize(text, has_stand_ins=True, add_special_tokens=False)
        return ids, inputs

    def requests(
        self, prompt_token_ids: list[int], params: SamplingParams | None, param: str = "prompt"
    ) -> list[Request]:
        """Returns a request for each of the `n` choices, in order."""
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            message = f"params must be a SamplingParams, got {reprlib.repr(params)}"
            raise InvalidInputError(message, "params")
        least_reply = 0 if params.max_tokens == 0 else 1
        self._require_room(len(prompt_token_ids), least_reply, "the prompt", param)
        check_ids(params, self.vocab_size)

        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self._eos_token_ids
        media = None
        plan = None
        if isinstance(prompt_token_ids, _ChatIds):
            media = prompt_token_ids.media
            plan = prompt_token_ids.plan
        expected = plan.expectation(params) if plan else None
        grammar = self._grammar(params, plan, expected)

        requests = []
        for choice, masks in enumerate(self._masks(params, stop_ids, grammar)):
            sampling = SamplingState(params, prompt_token_ids, masks, choice)
            reader = None
            if plan and expected:
                reader = ReplyReader(plan, expected, self.tokenizer, params)
            request = Request(sampling, self.max_model_len, self.tokenizer, stop_ids, media, reader)
            requests.append(request)
        return requests

    def _grammar(
        self, params: SamplingParams, plan: ReplyPlan | None, expected: Expectation | None
    ) -> Grammar | None:
        answer = grammar_of(params.structured_outputs) if params.structured_outputs else None
        if plan and expected and plan.needs_grammar(params):
            if params.ignore_eos:
                message = "ignore_eos cannot go with an enforced call, which ends on EOS"
                raise InvalidInputError(message, "ignore_eos")
            source = reply_grammar(
                expected, plan.tools, plan.choice, answer, may_think=plan.may_think
            )
            param = "structured_outputs" if answer else "tools"
            return self._grammars.compile(source, plan.marker_ids, param)
        return self._grammars.compile(json.dumps({"grammars": [answer]})) if answer else None

    def _masks(
        self, params: SamplingParams, stop_ids: frozenset[int], grammar: Grammar | None
    ) -> list[Masks | None]:
        """Returns each choice's masks, and refuses those that allow no first token."""
        banned = self._bad_words(params) + [[token] for token in self.tokenizer.missing_ids]
        masks = [
            Masks.of(params, self._num_drawable, stop_ids, banned, grammar and grammar.copy())
            for _ in range(params.n)
        ]
        fault = masks[0] and masks[0].fault([])
        if fault:
            raise InvalidInputError(fault, "structured_outputs" if grammar else "allowed_token_ids")
        return masks

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Returns the words' ids, both as they are after a space and at the start of a line."""
        spellings: set[str] = set()
        for word in params.bad_words or ():
            require_unicode(word, "bad_words")
            spellings.add(word)
            bare = word.lstrip(" ")
            if bare:
                spellings |= {bare, " " + bare}
        encoded = [self.tokenizer.encode(text, add_special_tokens=False) for text in spellings]
        return [ids for ids in encoded if ids]

    def _checked(self, ids: Sequence[Any], field: str, param: str) -> list[int]:
        if not ids:
            raise InvalidInputError(f"{field} is empty: it needs at least one token", param)
        self._require_room(len(ids), 0, field, param)
        return token_ids(ids, self.vocab_size, field, param)

    def _require_room(self, length: int, least_reply: int, field: str, param: str) -> None:
        if length + least_reply <= self.max_model_len:
            return
        message = (
            f"{field} has {length} tokens, but prompt and reply together must fit in "
            f"max_model_len={self.max_model_len}"
        )
        if self.max_model_len == self._pool_tokens:
            message += ", which is all that the KV pool holds"
        raise ContextLengthError(message, param)


def _default_params(checkpoint: Checkpoint) -> SamplingParams:
    try:
        return SamplingParams(**checkpoint.sampling_defaults)
    except InvalidInputError as error:
        path = checkpoint.files.generation_path
        raise ModelLoadError(f"{path}: {error}", "model") from error


def _is_list_of_prompts(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return not value or isinstance(as_list(value[0]), str | list)
