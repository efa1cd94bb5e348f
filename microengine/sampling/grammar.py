"""Structured output, through llguidance."""

import functools
import json
import re
from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ..errors import InvalidInputError, one_line
from ..text.tokenizer import Tokenizer
from .params import StructuredOutputsParams

# Where any whitespace may go, a small model can fill its reply with it.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


def _source(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        return grammar_from("choice", json.dumps(params.choice))
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    schema = {"type": "object"} if params.json is None else params.json
    return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)  # type: ignore[arg-type]


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._mask_bytes = matcher, -(-size // 32) * 4

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._mask_bytes * 8)

    def record(self, token: int) -> None:
        self._matcher.consume_token(token)

    def mask(self, drafts: Sequence[int]) -> bytes:
        """For the token after `drafts`. An illegal draft is never accepted, so what follows it does not matter."""
        taken = self._matcher.try_consume_tokens(list(drafts)) if drafts else 0
        mask = self._matcher.compute_bitmask()[: self._mask_bytes]
        if taken:
            self._matcher.rollback(taken)
        return bytes(self._mask_bytes) if self._matcher.is_error() else mask

    def error(self) -> str:
        return " ".join(self._matcher.get_error().split())[:300]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer, self._size, self._eos_token_ids = tokenizer, size, sorted(eos_token_ids)

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Takes about a second, so it waits for the first request that needs it."""
        if not self._eos_token_ids:
            raise ValueError("the model has no end-of-sequence token")
        definition = json.loads(self._tokenizer.backend.to_str())
        # llguidance takes any added token in angle brackets for a special one, but `<tool_call>` is text.
        if isinstance(vocabulary := definition["model"].get("vocab"), dict):
            added = definition["added_tokens"]
            tags = [
                token
                for token in added
                if not token["special"] and re.fullmatch("<[!-~]+>", token["content"])
            ]
            vocabulary.update(
                {
                    token["content"]: token["id"]
                    for token in added
                    if token["special"] or token in tags
                }
            )
            definition["added_tokens"] = [token for token in added if token not in tags]
        return LLTokenizer(
            json.dumps(definition),
            n_vocab=self._tokenizer.num_tokens,
            eos_token=self._eos_token_ids,
        )

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            matcher = LLMatcher(self._vocabulary, _source(params), log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # some faults show only at the first token
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except Exception as error:  # the GBNF converter raises plain Exception
            raise InvalidInputError(
                f"structured_outputs is invalid: {one_line(error)}", "structured_outputs"
            ) from None
        return Grammar(matcher, self._size)
