"""Finds where other conversations may part from one, so that a snapshot can be kept there.

A template does not say where it put a text, so that is searched for. A wrong place costs only time.
"""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..text.tokenizer import Tokenizer

_MOST_MARKS = 4  # as in Anthropic's API
_SEARCHED_CHARS = 200


def find_breakpoints(
    messages: Sequence[Any], blocks: Iterable[Any], token_ids: list[int], tokenizer: Tokenizer
) -> list[int]:
    """Returns the positions before the last message, and after each `cache_control` mark.

    `blocks` are further places for marks, which a protocol's messages have lost.
    """
    pieces = list(map(tokenizer.token_bytes, token_ids))
    prompt = b"".join(pieces)
    offsets = []
    if opening := "".join(_texts_of(messages[-1])[:1])[:_SEARCHED_CHARS]:
        offsets.append(prompt.rfind(opening.encode(errors="ignore")))
    for block in _marked([*blocks, *messages])[-_MOST_MARKS:]:
        ending = "".join(_texts_of(block)[-1:])[-_SEARCHED_CHARS:].encode(errors="ignore")
        if ending and (start := prompt.rfind(ending)) >= 0:
            offsets.append(start + len(ending))
    ends = list(itertools.accumulate(map(len, pieces)))
    return [bisect.bisect(ends, offset) for offset in offsets if offset > 0]


def _parts_of(block: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    content = block.get("content")
    return [part for part in content if isinstance(part, Mapping)] if type(content) is list else []


def _marked(blocks: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    every = (each for block in blocks for each in (*_parts_of(block), block))
    return [each for each in every if each.get("cache_control")]


def _texts_of(block: Mapping[str, Any]) -> list[str]:
    """Returns the texts of a message, a content block or a tool."""
    parts = (block, *_parts_of(block))
    values = (part.get(key) for part in parts for key in ("description", "text", "content"))
    return [value.strip() for value in values if isinstance(value, str)]
