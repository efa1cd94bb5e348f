"""Checks what a caller sends, and makes requests of it. Nothing invalid gets past here."""

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..config import as_list, token_ids
from ..errors import ContextLengthError, InvalidInputError, ModelLoadError
from ..models.checkpoint import Checkpoint
from ..sampling.grammar import GrammarCompiler
from ..sampling.masks import Masks
from ..sampling.params import SamplingParams, check_ids
from ..sampling.state import SamplingState
from ..scheduler.sequence import Media
from ..text.chat import ChatEncoder, ChatOptions, Medium, Message
from ..text.tokenizer import Tokenizer, require_unicode
from .request import Request

if TYPE_CHECKING:
    from ..media.encoder import MediaEncoder

Prompt = str | Sequence[int]
Conversation = Sequence[Message]


class _PromptWithMedia(list[int]):
    media: Media


class Inputs:
    """Safe to use from any thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        chat_template: str | None,
        media: "MediaEncoder | None",
    ) -> None:
        self.tokenizer, self.media = tokenizer, media
        self.vocab_size = checkpoint.vocab_size
        self.num_tokens = min(
            self.tokenizer.num_tokens, self.vocab_size
        )  # the ids that may be drawn
        try:
            self.default_params = SamplingParams(**checkpoint.sampling_defaults)
        except InvalidInputError as error:
            raise ModelLoadError(
                f"{checkpoint.folder / 'generation_config.json'}: {error}", "model"
            ) from error
        self.chat = ChatEncoder(
            tokenizer, chat_template or (media.chat_template if media else None)
        )
        own_eos = self.tokenizer.eos_token_id
        self._eos_token_ids = checkpoint.eos_token_ids.union(() if own_eos is None else (own_eos,))
        self._grammars = GrammarCompiler(self.tokenizer, self.num_tokens, self._eos_token_ids)

    def limit_to(self, max_model_len: int, pool_tokens: int) -> None:
        self.max_model_len = max_model_len
        self.tokenizer.limit_to(max_model_len)
        self._limit_note = (
            ", which is all that the KV pool holds" if max_model_len == pool_tokens else ""
        )

    def try_media(self, at_full_size: bool) -> None:
        """Takes dummy media through the processor. At full size, for the memory profile, it encodes them too."""
        if self.media is not None and (dummies := self.media.dummies(at_full_size)):
            parts = [
                {"type": f"{kind}_url", f"{kind}_url": ""}
                for kind, values in dummies.items()
                for _ in values
            ]
            text, _ = self.chat.render([{"role": "user", "content": parts}], ChatOptions(), [])
            inputs = self.media.process(text, dummies)
            if at_full_size:
                self.media.encode(inputs["input_ids"][0].tolist(), inputs)

    def encode(
        self, prompt: Prompt, field: str = "prompt", *, add_special_tokens: bool = True
    ) -> list[int]:
        given = as_list(prompt)
        if not isinstance(given, str | list):
            raise InvalidInputError(
                f"{field} must be text or a list of token ids, got {reprlib.repr(given)}", "prompt"
            )
        if given and isinstance(given, str):
            given = self.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        return self._checked(given, field, "prompt")

    def encode_all(
        self, prompts: Prompt | Sequence[Prompt], *, add_special_tokens: bool = True
    ) -> list[tuple[str | None, list[int]]]:
        """The text, if any, and the ids of one prompt or of a list of them. A list of numbers is one prompt."""
        listed = as_list(prompts)
        if not isinstance(listed, list) or (
            listed and not isinstance(as_list(listed[0]), str | list)
        ):
            listed = [listed]
        fields = (
            [f"prompt {index}" for index in range(len(listed))] if len(listed) != 1 else ["prompt"]
        )
        return [
            (
                prompt if isinstance(prompt, str) else None,
                self.encode(prompt, field, add_special_tokens=add_special_tokens),
            )
            for prompt, field in zip(listed, fields, strict=True)
        ]

    def encode_chat(self, messages: Conversation, options: ChatOptions | None = None) -> list[int]:
        encoder, media = self.media, list[Medium]()
        text, has_stand_ins = self.chat.render(
            messages, options or ChatOptions(), media if encoder else None
        )
        if encoder is None or not media:
            return self._checked(
                self.chat.tokenize(text, has_stand_ins), "the conversation", "messages"
            )
        inputs = encoder.process(text, encoder.decode(media))
        ids = inputs["input_ids"][0].tolist()
        if has_stand_ins:
            ids = self.chat.tokenize(self.tokenizer.decode(ids), True)
        prompt = _PromptWithMedia(
            self._checked(ids, "the conversation, with its media,", "messages")
        )
        prompt.media = encoder.encode(prompt, inputs)
        return prompt

    def requests(
        self, prompt_token_ids: list[int], params: SamplingParams | None, param: str = "prompt"
    ) -> list[Request]:
        """One for each of the `n` choices."""
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            raise InvalidInputError(
                f"params must be a SamplingParams, got {reprlib.repr(params)}", "params"
            )
        self._require_room(len(prompt_token_ids), params.max_tokens != 0, "the prompt", param)
        check_ids(params, self.vocab_size)
        stop_ids = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self._eos_token_ids
        )
        grammar = (
            self._grammars.compile(params.structured_outputs) if params.structured_outputs else None
        )
        banned = [*self._bad_words(params), *([token] for token in self.tokenizer.missing_ids)]
        requests = []
        for choice in range(params.n):
            masks = Masks.of(params, self.num_tokens, stop_ids, banned, grammar and grammar.copy())
            if choice == 0 and masks is not None and (fault := masks.fault([])):
                raise InvalidInputError(
                    fault, "structured_outputs" if grammar else "allowed_token_ids"
                )
            sampling = SamplingState(params, prompt_token_ids, masks, choice)
            requests.append(Request(sampling, self.max_model_len, self.tokenizer, stop_ids))
            requests[-1].media = (
                prompt_token_ids.media if isinstance(prompt_token_ids, _PromptWithMedia) else None
            )
        return requests

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a line."""
        spellings: list[str] = []
        for word in params.bad_words or ():
            require_unicode(word, "bad_words")
            spellings += (
                {word, word.lstrip(" "), " " + word.lstrip(" ")} if word.strip(" ") else [word]
            )
        return [
            ids
            for text in spellings
            if (ids := self.tokenizer.encode(text, add_special_tokens=False))
        ]

    def _checked(self, ids: Sequence[Any], field: str, param: str) -> list[int]:
        if not ids:
            raise InvalidInputError(f"{field} is empty: it needs at least one token", param)
        self._require_room(len(ids), 0, field, param)
        return token_ids(ids, self.vocab_size, field, param)

    def _require_room(self, length: int, reply: int, field: str, param: str) -> None:
        if length + reply > self.max_model_len:
            raise ContextLengthError(
                f"{field} has {length} tokens, but prompt and reply together must fit in "
                f"max_model_len={self.max_model_len}{self._limit_note}",
                param,
            )
