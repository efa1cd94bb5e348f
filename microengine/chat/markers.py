"""The added tokens that give a prompt its structure, and tokenising that keeps others as text."""

import functools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import tokenizers
from tokenizers.models import WordLevel

from ..text.tokenizer import Tokenizer
from .escapes import Escapes

# Vocabularies keep this shape for control tokens, with ASCII or with full-width bars.
_CONTROL_SHAPE = re.compile("<[|\uff5c].+[|\uff5c]>")
# Any text may hold a word, or a run of spaces or signs. A tag has both letters and signs.
_PLAIN_TEXT = re.compile(r"\s*[^\W_]+\s*|[\W_]+")


class MarkerSpan(NamedTuple):
    """Where a marker lies in a text, with any whitespace that it strips."""

    token_id: int
    start: int
    end: int


class Markers:
    """The special tokens, the control tokens, and the added tokens that `structure` holds."""

    def __init__(self, tokenizer: Tokenizer, structure: str) -> None:
        """`structure` has all that a template is known to write."""
        self._tokenizer = tokenizer
        self._tokens = {
            token_id: token
            for token_id, token in tokenizer.added_tokens.items()
            if token.special
            or _CONTROL_SHAPE.fullmatch(token.content)
            or (token.content in structure and not _PLAIN_TEXT.fullmatch(token.content))
        }
        self.texts = [token.content for token in self._tokens.values()]

        # A tokenizer that knows nothing else finds them in one pass, however many they are.
        self._finder = tokenizers.Tokenizer(WordLevel({"": 0}, unk_token=""))
        self._finder.add_tokens(list(self._tokens.values()))
        self._real_ids = {
            self._finder.token_to_id(token.content): token_id
            for token_id, token in self._tokens.items()
        }

    def find(self, text: str) -> list[MarkerSpan]:
        (found,) = self._finder.encode_batch([text])
        return [
            MarkerSpan(self._real_ids[own_id], *offsets)
            for own_id, offsets in zip(found.ids, found.offsets, strict=True)
            if own_id in self._real_ids
        ]

    def ids_in(self, text: str) -> list[int]:
        return [span.token_id for span in self.find(text)]

    def ordinary_among(self, text: str) -> list[str]:
        """Returns the markers in a text that are not special tokens."""
        tokens = [self._tokens[token_id] for token_id in self.ids_in(text)]
        return [token.content for token in tokens if not token.special]

    def encode(self, text: str, escapes: Escapes | None) -> list[int]:
        """Returns the ids of a prompt. What its escapes stand for is never a part of a marker."""
        spans = self.find(text)
        if escapes is None:
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            # A normaliser can make a marker of other characters, such as full-width ones.
            if sum(token_id in self._tokens for token_id in ids) <= len(spans):
                return ids

        def between(start: int, end: int) -> Iterator[int]:
            part = escapes.restore(text[start:end]) if escapes else text[start:end]
            return self._as_text(part, is_first=start == 0)

        ids = []
        position = 0
        for span in spans:
            ids += [*between(position, span.start), span.token_id]
            position = span.end
        return [*ids, *between(position, len(text))]

    def _as_text(self, text: str, *, is_first: bool) -> Iterator[int]:
        backend = self._for_first_text if is_first else self._for_later_text
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
        for token_id in encoding.ids:
            marker = self._tokens.get(token_id)
            if marker and marker.content in text:  # the ordinary vocabulary has it too
                letters = self._for_later_text.encode_batch_fast(
                    list(marker.content), add_special_tokens=False
                )
                yield from (each for letter in letters for each in letter.ids)
            else:
                yield token_id

    @functools.cached_property
    def _for_first_text(self) -> tokenizers.Tokenizer:
        return self._without_markers(self._tokenizer.backend.to_str())

    @functools.cached_property
    def _for_later_text(self) -> tokenizers.Tokenizer:
        """SentencePiece's space may belong before a prompt's first word, and not after a marker."""
        definition = self._tokenizer.backend.to_str()
        changed = definition.replace('"prepend_scheme":"first"', '"prepend_scheme":"never"')
        return self._without_markers(changed)

    def _without_markers(self, definition: str) -> tokenizers.Tokenizer:
        parsed = json.loads(definition)
        for token in parsed["added_tokens"]:
            token["special"] = token["id"] in self._tokens
        backend = tokenizers.Tokenizer.from_str(json.dumps(parsed))
        backend.encode_special_tokens = True
        return backend
