"""Holds a reply to a schema, pattern or grammar, through llguidance."""

import json
import re
from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ..errors import InvalidInputError, one_line
from ..text.tokenizer import Tokenizer
from .masks import mask_bytes
from .params import StructuredOutputsParams
from .schemas import JSON_LAYOUT, Json, enforceable

_LIMITS = LLParserLimits(verbose_errors=False)
_TAG = re.compile("<.+>")
_IRREVERSIBLE = re.compile(r"\b(max_tokens|stop)\s*=")  # llguidance cannot roll these rules back


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, size: int, can_roll_back: bool) -> None:
        self._matcher = matcher
        self._size = size
        self._can_roll_back = can_roll_back

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size, self._can_roll_back)

    def record(self, token: int) -> None:
        self._matcher.consume_token(token)

    def mask(self, drafts: Sequence[int]) -> bytes:
        """Returns the mask for the token after `drafts`.

        An illegal draft is never accepted, so the mask after one does not matter.
        """
        matcher = self._matcher
        if drafts and not self._can_roll_back:
            matcher = matcher.deep_copy()
        taken = matcher.try_consume_tokens(list(drafts)) if drafts else 0
        mask = matcher.compute_bitmask()[: mask_bytes(self._size)]
        if taken and self._can_roll_back:
            matcher.rollback(taken)
        if matcher.is_error():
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
        # These are llguidance's views of the tokenizer. Each takes about a second to make.
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}

    def compile(
        self, source: str, as_text: frozenset[int] = frozenset(), param: str = "structured_outputs"
    ) -> Grammar:
        """The special tokens in `as_text` may stand for their text. Errors name `param`."""
        try:
            matcher = LLMatcher(self._vocabulary(as_text), source, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # some faults show only at the first token
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise InvalidInputError(f"{param} is invalid: {one_line(error)}", param) from None
        return Grammar(matcher, self._size, can_roll_back=not _IRREVERSIBLE.search(source))

    def _vocabulary(self, as_text: frozenset[int]) -> LLTokenizer:
        if not self._eos_token_ids:
            raise ValueError("the model has no end-of-sequence token")
        if as_text not in self._vocabularies:
            definition = json.loads(self._tokenizer.backend.to_str())
            self._make_tags_ordinary(definition, as_text.difference(self._eos_token_ids))
            self._vocabularies[as_text] = LLTokenizer(
                json.dumps(definition),
                n_vocab=self._tokenizer.num_tokens,
                eos_token=self._eos_token_ids,
            )
        return self._vocabularies[as_text]

    def _make_tags_ordinary(self, definition: Json, as_text: frozenset[int]) -> None:
        """Moves added tokens such as `<tool_call>` into a tokenizer.json's plain vocabulary.

        llguidance takes any added token in angle brackets for a special one, but these are text.
        """
        vocabulary = definition["model"].get("vocab")
        if not isinstance(vocabulary, dict):
            return
        kept = []
        for token in definition["added_tokens"]:
            text = token["content"]
            if token["id"] in as_text or (not token["special"] and _TAG.fullmatch(text)):
                vocabulary.pop(text, None)
                vocabulary[self._tokenizer.vocabulary_name(text)] = token["id"]
            else:
                vocabulary[text] = token["id"]  # or it would be given another id
                kept.append(token)
        definition["added_tokens"] = kept


def grammar_of(form: StructuredOutputsParams) -> Json:
    """Returns a form as an entry of llguidance's list of grammars."""
    try:
        if form.regex is not None:
            source = grammar_from("regex", form.regex)
        elif form.choice is not None:
            source = grammar_from("choice", json.dumps(form.choice))
        elif form.grammar is not None:
            source = grammar_from("grammar", form.grammar)
        else:
            schema = json.loads(form.json) if isinstance(form.json, str) else form.json
            schema = enforceable({"type": "object"} if schema is None else schema)
            source = LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)  # type: ignore[arg-type]

        if not source.startswith("{"):
            return {"lark_grammar": source}
        (entry,) = json.loads(source)["grammars"]
        return dict(entry)
    except Exception as error:  # the GBNF converter raises plain Exception
        message = f"structured_outputs is invalid: {one_line(error)}"
        raise InvalidInputError(message, "structured_outputs") from None
