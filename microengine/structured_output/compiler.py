"""Compiles a schema, pattern or grammar for llguidance to hold replies to."""

import contextlib
import contextvars
import json
import math
import re
import threading
from collections.abc import Iterator

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ..chat.reply import ReplyPlan
from ..core.sampling.masks import Mask, mask_bytes
from ..core.sampling.param_types import StructuredOutputsParams
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError, one_line
from ..text.tokenizer import Tokenizer
from ..threads.pools import ThreadPools
from .executor import MaskExecutor
from .matching import CompiledGrammar
from .schemas import JSON_LAYOUT, Json, enforceable

_LIMITS = LLParserLimits(verbose_errors=False)
_TAG = re.compile("<.+>")
_IRREVERSIBLE = re.compile(r"\b(max_tokens|stop)\s*=")  # llguidance cannot roll these rules back

_LARGE_SOURCE = 64 * 1024  # characters
_LARGE_REPEAT = 10_000  # bytes that a grammar forces, each of which llguidance walks at once
_LONG_REPEAT = re.compile(r'(?:\{|"min(?:Length|Items)":) *([1-9][0-9]{2,8})')

CallGrammars = dict[tuple[object, ...], CompiledGrammar]  # those that one call has compiled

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

    def __init__(self, tokenizer: Tokenizer, size: int, threads: ThreadPools) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._threads = threads
        # These are llguidance's views of the tokenizer. Each takes about a second to make.
        self._vocabularies: dict[tuple[frozenset[int], ...], LLTokenizer] = {}
        self._lock = threading.Lock()

    def for_request(
        self,
        params: SamplingParams,
        plan: ReplyPlan | None,
        eos_token_ids: frozenset[int],
        known: CallGrammars,
    ) -> CompiledGrammar:
        """Returns the grammar of a request's structured output, or of the whole reply to a chat."""
        answer = grammar_of(params.structured_outputs) if params.structured_outputs else None
        source = json.dumps({"grammars": [answer]})
        as_text: frozenset[int] = frozenset()
        if plan and plan.needs_grammar(params):
            if params.ignore_eos and plan.enforces_calls:
                message = "ignore_eos cannot go with an enforced call, which ends on EOS"
                raise InvalidInputError(message, "ignore_eos")
            source = plan.grammar(params, answer)
            as_text = plan.marker_ids
        key = (source, eos_token_ids, as_text)
        if key not in known:
            known[key] = self.compile(*key, param="structured_outputs" if answer else "tools")
        return known[key]

    def compile(
        self, source: str, eos_token_ids: frozenset[int], as_text: frozenset[int], param: str
    ) -> CompiledGrammar:
        """The special tokens in `as_text` count as their text. Errors name `param`."""
        if _defers_large.get() and _looks_large(source):
            raise LargeGrammarError
        try:
            vocabulary = self._vocabulary(eos_token_ids, as_text - eos_token_ids)
            matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
            bits = matcher.compute_bitmask()  # some faults show only at the first token
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise InvalidInputError(f"{param} is invalid: {one_line(error)}", param) from None
        return CompiledGrammar(
            matcher=matcher,
            first_mask=Mask(bits[: mask_bytes(self._size)]),
            can_roll_back=not _IRREVERSIBLE.search(source),
            executor=MaskExecutor(self._threads),
            tokenizer=self._tokenizer,
        )

    def _vocabulary(self, eos_token_ids: frozenset[int], as_text: frozenset[int]) -> LLTokenizer:
        if not eos_token_ids:
            raise ValueError("the model has no end-of-sequence token")
        with self._lock:  # or calls that come together would each make one
            if (eos_token_ids, as_text) not in self._vocabularies:
                definition = json.loads(self._tokenizer.backend.to_str())
                self._make_tags_ordinary(definition, as_text)
                self._vocabularies[eos_token_ids, as_text] = LLTokenizer(
                    json.dumps(definition),
                    n_vocab=self._tokenizer.num_tokens,
                    eos_token=sorted(eos_token_ids),
                )
            return self._vocabularies[eos_token_ids, as_text]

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
