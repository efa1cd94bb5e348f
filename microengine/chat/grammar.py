"""Writes the grammar of a whole reply: any reasoning, and then calls or an answer of a set form."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher

from ..errors import InvalidInputError, one_line
from ..sampling.schemas import Json, closed, enforceable
from .argument_grammar import ANY_TEXT, Rules, arguments_rule, literal
from .forms import NAME, CallForm, JsonObject, Keywords, Tags
from .parser import Expectation
from .tools import Tool, ToolChoice

# Forcing would make the model spell out a marker, for which it has a token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_GAP = r"/[ \n]{1,4}/?"
_ANY_ARGUMENTS: Json = {"type": "object"}


def reply_grammar(
    expected: Expectation,
    tools: Sequence[Tool],
    choice: ToolChoice,
    answer: Json | None,
    *,
    may_think: bool,
) -> str:
    """Returns llguidance's list of grammars. `answer` is an entry of one, or None for any text."""
    rules = Rules()
    thought = expected.thought
    calls = _Calls(rules, expected.form, tools, choice.parallel) if tools else None

    if answer is None and calls and choice.mode == "auto":
        start = calls.among_text()
        if thought and expected.is_thinking:
            start = f"{rules.text_through(thought.closing)} ({start})"
    else:
        bodies = [calls.run()] if calls else []
        if answer is not None and choice.mode != "required":
            bodies.append(f"{literal(thought.answer if thought else '')} @answer")
        start = f"({' | '.join(bodies)})"
        if thought:
            rest = f"{rules.text_through(thought.closing)} {literal(thought.next_message) or _GAP}"
            if expected.is_thinking:
                start = f"{rest} {start}"
            elif may_think:
                start = f"({_GAP} {literal(thought.opening)} {rest})? {start}"

    grammars = [{"lark_grammar": _lark(start, rules)}]
    if answer is not None:
        grammars.append(answer | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _lark(start: str, rules: Rules) -> str:
    return "\n".join([_OPTIONS, f"start: {start}", *rules.lines])


class _Calls:
    """Writes the rules for calls to some tools."""

    def __init__(self, rules: Rules, form: CallForm, tools: Sequence[Tool], several: bool) -> None:
        self._rules = rules
        self._form = form
        self._several = several and form.separator is not None
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}
        # A head that the parser merely puts up with would let the model past the schema.
        self._heads = [head for head in form.heads if not head.endswith(f'{NAME}"')]

    def run(self) -> str:
        """Returns a rule for one or more calls."""
        return self._run([self._form.opening + head for head in self._heads])

    def among_text(self) -> str:
        """Returns a rule for any text, in which whatever starts a call must go on as one."""
        form = self._form
        starts = [(form.opening + head).partition(form.trigger) for head in self._heads]
        run = self._run([after for _, trigger, after in starts if trigger])
        lead = self._rules.text_through(form.trigger)
        if self._several:
            return f"({lead} {run})* {ANY_TEXT}"
        return f"{ANY_TEXT} | {lead} {run}"

    def _run(self, first_heads: list[str]) -> str:
        form = self._form
        further = ""
        if self._several:
            further = f"({literal(form.separator or '')} {self._call(self._heads[:1])})*"
        return self._rules.add(f"{self._call(first_heads)} {further} {literal(form.ending)}")

    def _call(self, heads: list[str]) -> str:
        choices = []
        for name, arguments in self._arguments.items():
            spellings = dict.fromkeys(literal(head.replace(NAME, name)) for head in heads)
            # As one terminal, since llguidance limits how many may be possible at one place.
            choices.append(f"{self._rules.add_terminal(' | '.join(spellings))} {arguments}")
        return self._rules.add(f"({' | '.join(choices)}) {literal(self._form.closing)}")

    def _arguments_of(self, tool: Tool) -> str:
        """Returns a rule for a tool's arguments. Only a strict tool's schema can be refused."""
        style = self._form.arguments
        try:
            schema = tool.parameters | {"type": "object"}
            if schema.keys() <= {"type", "required", "description", "title"}:
                schema = {"properties": {}} | schema
            schema = enforceable(closed(schema))
            _check(JsonObject(), schema)
            if not isinstance(style, JsonObject):
                _check(style, schema)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            # A schema is whatever JSON the caller sent, so reading it can fail in many ways.
            if tool.strict:
                message = (
                    f"tools: the schema of {tool.name!r} cannot be enforced: {one_line(error)}"
                )
                raise InvalidInputError(message, "tools") from None
            schema = _ANY_ARGUMENTS
        return arguments_rule(self._rules, style, schema)


def _check(style: JsonObject | Keywords | Tags, schema: Json) -> None:
    rules = Rules()
    start = arguments_rule(rules, style, schema)
    if problem := LLMatcher.validate_grammar(_lark(f'{start} "."', rules)):
        raise ValueError(problem.splitlines()[0])
