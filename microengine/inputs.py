"""Checks what a caller sends, and makes requests of it. Nothing invalid gets past here."""

import operator
import reprlib
from collections.abc import Sequence
from typing import Any

from .errors import ContextLengthError, InvalidInputError, ModelLoadError
from .models.checkpoint import Checkpoint
from .request import Request
from .sampling.params import SamplingParams
from .text.chat import ChatEncoder, Message
from .text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Conversation = Sequence[Message]


def _as_list(value: Any) -> Any:
    """Arrays, tensors and other sequences as lists; anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray) else value


class Inputs:
    """Safe to use from any thread."""

    def __init__(self, checkpoint: Checkpoint, max_model_len: int, pool_tokens: int) -> None:
        self.tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
        self.max_model_len = max_model_len
        self.vocab_size = checkpoint.spec.vocab_size
        try:
            self.default_params = SamplingParams(**checkpoint.sampling_defaults)
        except InvalidInputError as error:
            raise ModelLoadError(f"{checkpoint.folder / 'generation_config.json'}: {error}", "model") from error
        self._limit_note = ", which is all that the KV pool holds" if max_model_len == pool_tokens else ""
        self._chat = ChatEncoder(self.tokenizer)
        own_eos = self.tokenizer.eos_token_id
        self._eos_token_ids = checkpoint.eos_token_ids.union(() if own_eos is None else (own_eos,))

    def encode(self, prompt: Prompt, field: str = "prompt") -> list[int]:
        given = _as_list(prompt)
        if not isinstance(given, str | list):
            raise InvalidInputError(f"{field} must be text or a list of token ids, got {reprlib.repr(given)}", "prompt")
        ids = self.tokenizer.encode(given) if given and isinstance(given, str) else given
        return self._checked(ids, field, "prompt")

    def encode_all(self, prompts: Prompt | Sequence[Prompt]) -> list[tuple[str | None, list[int]]]:
        """The text, if any, and the ids of one prompt or of a list of them. A list of numbers is one prompt."""
        listed = _as_list(prompts)
        if not isinstance(listed, list) or (listed and not isinstance(_as_list(listed[0]), str | list)):
            listed = [listed]
        fields = [f"prompt {index}" for index in range(len(listed))] if len(listed) != 1 else ["prompt"]
        return [
            (prompt if isinstance(prompt, str) else None, self.encode(prompt, field))
            for prompt, field in zip(listed, fields, strict=True)
        ]

    def encode_chat(self, messages: Conversation) -> list[int]:
        return self._checked(self._chat.encode(messages), "the conversation", "messages")

    def request(self, prompt_token_ids: list[int], params: SamplingParams | None) -> Request:
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            raise InvalidInputError(f"params must be a SamplingParams, got {reprlib.repr(params)}", "params")
        for token in params.stop_token_ids or ():
            self._token_id(token, "stop_token_ids", "stop_token_ids")
        return Request(prompt_token_ids, params, self.max_model_len, self.tokenizer, self._eos_token_ids)

    def _checked(self, ids: Sequence[Any], field: str, param: str) -> list[int]:
        if not ids:
            raise InvalidInputError(f"{field} is empty: it needs at least one token", param)
        if len(ids) >= self.max_model_len:
            raise ContextLengthError(
                f"{field} has {len(ids)} tokens, but prompt and reply together must fit in "
                f"max_model_len={self.max_model_len}{self._limit_note}",
                param,
            )
        return [self._token_id(token, field, param) for token in ids]

    def _token_id(self, token: Any, field: str, param: str) -> int:
        try:
            index = operator.index(token)
        except TypeError:
            index = -1
        if isinstance(token, bool) or not 0 <= index < self.vocab_size:
            raise InvalidInputError(
                f"{field} holds {reprlib.repr(token)}, but the vocabulary's ids are 0 to {self.vocab_size - 1}", param
            )
        return index
