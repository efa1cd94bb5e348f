"""Holds a reply to a schema, pattern or grammar, through llguidance."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ..errors import InvalidInputError, one_line
from ..text.tokenizer import Tokenizer
from .masks import mask_bytes
from .params import StructuredOutputsParams

# Where any whitespace may go, a small model can fill its reply with it.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_TAG = re.compile("<[!-~]+>")


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def record(self, token: int) -> None:
        self._matcher.consume_token(token)

    def mask(self, drafts: Sequence[int]) -> bytes:
        """Returns the mask for the token after `drafts`.

        An illegal draft is never accepted, so the mask after one does not matter.
        """
        taken = self._matcher.try_consume_tokens(list(drafts)) if drafts else 0
        mask = self._matcher.compute_bitmask()[: mask_bytes(self._size)]
        if taken:
            self._matcher.rollback(taken)
        if self._matcher.is_error():
            return bytes(mask_bytes(self._size))
        return mask

    def error(self) -> str:
        """Returns why the grammar failed, or an empty string."""
        return " ".join(self._matcher.get_error().split())[:300]


class GrammarCompiler:
    """Makes grammars over one tokenizer's first `size` tokens."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos_token_ids = sorted(eos_token_ids)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            matcher = LLMatcher(self._vocabulary, _source(params), log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # some faults show only at the first token
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except Exception as error:  # the GBNF converter raises plain Exception
            message = f"structured_outputs is invalid: {one_line(error)}"
            raise InvalidInputError(message, "structured_outputs") from None
        return Grammar(matcher, self._size)

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        """llguidance's view of the tokenizer. It takes about a second, so it is made on demand."""
        if not self._eos_token_ids:
            raise ValueError("the model has no end-of-sequence token")
        definition = json.loads(self._tokenizer.backend.to_str())
        _make_tags_ordinary(definition)
        return LLTokenizer(
            json.dumps(definition),
            n_vocab=self._tokenizer.num_tokens,
            eos_token=self._eos_token_ids,
        )


def _make_tags_ordinary(definition: dict[str, Any]) -> None:
    """Moves added tokens such as `<tool_call>` into a tokenizer.json's plain vocabulary.

    llguidance takes any added token in angle brackets for a special one, but these are text.
    """
    vocabulary = definition["model"].get("vocab")
    if not isinstance(vocabulary, dict):
        return
    kept = []
    for token in definition["added_tokens"]:
        is_tag = not token["special"] and _TAG.fullmatch(token["content"])
        if is_tag or token["special"]:
            vocabulary[token["content"]] = token["id"]
        if not is_tag:
            kept.append(token)
    definition["added_tokens"] = kept


def _source(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        return grammar_from("choice", json.dumps(params.choice))
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    schema = {"type": "object"} if params.json is None else params.json
    return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)  # type: ignore[arg-type]
