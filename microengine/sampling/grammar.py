"""Compiles a schema, pattern or grammar for llguidance to hold replies to."""

import contextlib
import contextvars
import json
import math
import re
import threading
from collections.abc import Collection, Iterator

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ..errors import InvalidInputError, one_line
from ..text.tokenizer import Tokenizer
from .lane import Lane
from .masks import mask_bytes
from .matching import Compiled, Mask
from .params import StructuredOutputsParams
from .schemas import JSON_LAYOUT, Json, enforceable

_LIMITS = LLParserLimits(verbose_errors=False)
_TAG = re.compile("<.+>")
_IRREVERSIBLE = re.compile(r"\b(max_tokens|stop)\s*=")  # llguidance cannot roll these rules back

_LARGE_SOURCE = 64 * 1024  # characters
_LARGE_REPEAT = 10_000  # bytes that a grammar forces, each of which llguidance walks at once
_LONG_REPEAT = re.compile(r'(?:\{|"min(?:Length|Items)":) *([1-9][0-9]{2,8})')

_defers_large = contextvars.ContextVar("defers_large", default=False)


class LargeGrammarError(Exception):
    """A grammar may take seconds and a hundred megabytes to compile, so it should wait its turn."""


@contextlib.contextmanager
def deferring_large_grammars() -> Iterator[None]:
    """Within this block, `compile` raises LargeGrammarError instead of starting on one."""
    token = _defers_large.set(True)
    try:
        yield
    finally:
        _defers_large.reset(token)


class GrammarCompiler:
    """Makes grammars over one tokenizer's first `size` tokens."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.size = size
        self._eos_token_ids = sorted(eos_token_ids)
        # These are llguidance's views of the tokenizer. Each takes about a second to make.
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
        self._lock = threading.Lock()

    def compile(
        self, source: str, as_text: frozenset[int] = frozenset(), param: str = "structured_outputs"
    ) -> Compiled:
        """The special tokens in `as_text` may stand for their text. Errors name `param`."""
        if _defers_large.get() and _looks_large(source):
            raise LargeGrammarError
        try:
            matcher = LLMatcher(self._vocabulary(as_text), source, log_level=0, limits=_LIMITS)
            bits = matcher.compute_bitmask()  # some faults show only at the first token
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise InvalidInputError(f"{param} is invalid: {one_line(error)}", param) from None
        return Compiled(
            matcher=matcher,
            first_mask=Mask(bits[: mask_bytes(self.size)]),
            can_roll_back=not _IRREVERSIBLE.search(source),
            lane=Lane(),
        )

    def _vocabulary(self, as_text: frozenset[int]) -> LLTokenizer:
        if not self._eos_token_ids:
            raise ValueError("the model has no end-of-sequence token")
        with self._lock:  # or calls that come together would each make one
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


def _looks_large(source: str) -> bool:
    """llguidance cannot be stopped or asked beforehand, so this is a guess from the text."""
    if len(source) > _LARGE_SOURCE:
        return True
    return math.prod(map(int, _LONG_REPEAT.findall(source))) >= _LARGE_REPEAT  # they may nest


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
