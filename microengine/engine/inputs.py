"""Checks what a caller sends, and makes requests of it. Nothing invalid gets past here."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import ContextLengthError, InvalidInputError, ModelLoadError
from ..models.checkpoint import Checkpoint
from ..sampling.grammar import GrammarCompiler
from ..sampling.masks import Masks
from ..sampling.params import SamplingParams
from ..sampling.state import SamplingState
from ..sampling.token_ids import as_list, check_ids, token_ids
from ..scheduler.sequence import Media
from ..text.chat import ChatOptions, Medium, Message
from ..text.tokenizer import require_unicode
from ..worker.startup import Started
from .request import Request

Prompt = str | Sequence[int]
Conversation = Sequence[Message]


class EncodedPrompt(NamedTuple):
    text: str | None  # None if it was given as ids or as messages
    token_ids: list[int]


class _IdsWithMedia(list[int]):
    """A conversation's token ids, with the embeddings of its media."""

    def __init__(self, ids: list[int], media: Media) -> None:
        super().__init__(ids)
        self.media = media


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
        """Returns the ids of a conversation under the chat template, and encodes its media."""
        encoder = self.media
        media: list[Medium] | None = [] if encoder else None
        text, has_stand_ins = self.chat.render(messages, options or ChatOptions(), media)
        if encoder is None or not media:
            ids = self.chat.tokenize(text, has_stand_ins)
            return self._checked(ids, "the conversation", "messages")

        inputs = encoder.process(text, encoder.decode(media))
        ids = inputs["input_ids"][0].tolist()
        if has_stand_ins:  # the processor's tokenizer does not know them
            ids = self.chat.tokenize(self.tokenizer.decode(ids), True)
        ids = self._checked(ids, "the conversation, with its media,", "messages")
        return _IdsWithMedia(ids, encoder.encode(ids, inputs))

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
        if isinstance(prompt_token_ids, _IdsWithMedia):
            media = prompt_token_ids.media
        requests = []
        for choice, masks in enumerate(self._masks(params, stop_ids)):
            sampling = SamplingState(params, prompt_token_ids, masks, choice)
            requests.append(Request(sampling, self.max_model_len, self.tokenizer, stop_ids, media))
        return requests

    def _masks(self, params: SamplingParams, stop_ids: frozenset[int]) -> list[Masks | None]:
        """Returns each choice's masks, and refuses those that allow no first token."""
        grammar = None
        if params.structured_outputs:
            grammar = self._grammars.compile(params.structured_outputs)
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
