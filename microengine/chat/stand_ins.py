"""Keeps the special tokens that a template writes apart from the same text in a message."""

import functools
import re
import secrets
from typing import Any, NamedTuple

import tokenizers

from ..text.tokenizer import Tokenizer

_MATCHES_NOTHING = "(?!)"
_SECRET_BYTES = 12


class _StandInTokenizer(NamedTuple):
    """A copy of the tokenizer that reads special tokens as text, and stand-ins as tokens."""

    backend: tokenizers.Tokenizer
    real_ids: dict[int | None, int]  # the special token's id, by the id of its stand-in


class StandIns:
    """Gives each special token a stand-in that no message can guess.

    Tokens and stand-ins are swapped once before the template runs, and once after. That restores
    the messages' text, and leaves stand-ins only where the template itself wrote a special token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

        secret = secrets.token_hex(_SECRET_BYTES)
        self._counterparts: dict[str, str] = {}
        for token_id, token in tokenizer.special_tokens.items():
            stand_in = f"<{secret}{token_id}>"
            self._counterparts[token.content] = stand_in
            self._counterparts[stand_in] = token.content

        longest_first = sorted(self._counterparts, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)

    def swap(self, value: Any) -> Any:
        """Swaps special tokens and their stand-ins, in every string that `value` holds."""
        if isinstance(value, dict):
            return {self.swap(key): self.swap(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.swap(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._counterparts[match.group()], value)
        return value

    def spells_a_token(self, texts: list[str]) -> bool:
        """Returns whether texts would hold a special token if a template ran them together."""
        stripped = [text.strip() for text in texts]
        return any(self._pattern.search("".join(each)) for each in (texts, stripped))

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Returns the ids of a text that a template wrote from swapped messages."""
        copy = self._tokenizer_copy
        (encoding,) = copy.backend.encode_batch_fast(
            [self.swap(text)], add_special_tokens=add_special_tokens
        )
        return [copy.real_ids.get(token_id, token_id) for token_id in encoding.ids]

    @functools.cached_property
    def _tokenizer_copy(self) -> _StandInTokenizer:
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True

        real_ids = {}
        for token_id, token in self._tokenizer.special_tokens.items():
            stand_in = self._counterparts[token.content]
            added = tokenizers.AddedToken(
                stand_in,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            backend.add_tokens([added])
            real_ids[backend.token_to_id(stand_in)] = token_id
        return _StandInTokenizer(backend, real_ids)
