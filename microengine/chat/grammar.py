"""Writes the grammar of a whole reply: any reasoning, and then calls or an answer of a set form."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher

from ..errors import InvalidInputError, one_line
from ..structured_output.schemas import Json, closed, enforceable
from .argument_grammar import ANY_TEXT, Rules, arguments_rule, literal
from .forms import NAME, JsonObject, Keywords, ReasoningFormat, Tags, ToolCallFormat
from .parser import ParserConfig
from .tools import Tool, ToolChoice

# Forcing would make the model spell out a marker, for which it has a token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_GAP = r"/[ \n]{1,4}/?"
_ANY_ARGUMENTS: Json = {"type": "object"}


def reply_grammar(
    expected: ParserConfig,
    tools: Sequence[Tool],
    choice: ToolChoice,
    answer: Json | None,
    *,
    may_think: bool,
    skips_thought: bool = False,
    forbids_calls: bool = False,
) -> str:
    """Returns llguidance's list of grammars. `answer` is an entry of one, or None for any text.

    With `skips_thought`, a thought that has been opened must be closed at once.
    """
    rules = Rules()
    thought = expected.thought
    calls = _Calls(rules, expected.form, tools, choice.parallel) if tools else None
    text = _free_text(rules, expected, skips_thought, forbids_calls)
    # Where each message has a header, only the answer's header rules out a thought or a call.
    needs_header = thought and thought.answer and (skips_thought or forbids_calls)

    def rest_of(thought: ReasoningFormat) -> str:
        if skips_thought:
            return f"{_GAP} {literal(thought.closing)}"
        return rules.text_through(thought.closing)

    if answer is None and choice.mode != "required" and not needs_header:
        if thought and skips_thought and not expected.is_thinking:
            # A model that was refused its marker would write something like it.
            empty_thought = f"{_GAP} {literal(thought.opening)} {rest_of(thought)}"
            text = rules.add_terminal(f"({empty_thought})? {text}")
        start = calls.among_text(text) if calls else text
        if thought and expected.is_thinking:
            start = f"{rest_of(thought)} ({start})"
    else:
        bodies = [calls.run()] if calls else []
        if choice.mode != "required":
            header = literal(thought.answer if thought else "")
            bodies.append(f"{header} {text if answer is None else '@answer'}")
        start = f"({' | '.join(bodies)})"
        if thought:
            rest = f"{rest_of(thought)} {literal(thought.next_message) or _GAP}"
            if expected.is_thinking:
                start = f"{rest} {start}"
            elif may_think and not skips_thought:
                start = f"({_GAP} {literal(thought.opening)} {rest})? {start}"

    grammars = [{"lark_grammar": _lark(start, rules)}]
    if answer is not None:
        grammars.append(answer | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _free_text(rules: Rules, expected: ParserConfig, no_thought: bool, no_calls: bool) -> str:
    """Returns a terminal for any text that does not start what is ruled out."""
    starts = []
    if no_thought and expected.thought:
        starts.append(f"{ANY_TEXT} {literal(expected.thought.opening)}")
    if no_calls:
        before = _GAP if expected.form.stands_alone else ANY_TEXT
        starts += [f"{before} {literal(trigger)}" for trigger in expected.form.triggers]
    if not starts:
        return ANY_TEXT
    return rules.add_terminal(f"{ANY_TEXT} & ~(({' | '.join(starts)}) {ANY_TEXT})")


def _lark(start: str, rules: Rules) -> str:
    return "\n".join([_OPTIONS, f"start: {start}", *rules.lines])


class _Calls:
    """Writes the rules for calls to some tools."""

    def __init__(
        self, rules: Rules, form: ToolCallFormat, tools: Sequence[Tool], several: bool
    ) -> None:
        self._rules = rules
        self._form = form
        self._several = several and form.separator is not None
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}
        # A head that the parser merely puts up with would let the model past the schema.
        self._heads = [head for head in form.heads if not head.endswith(f'{NAME}"')]

    def run(self) -> str:
        """Returns a rule for one or more calls."""
        return self._run([start + head for start in self._form.openings for head in self._heads])

    def among_text(self, text: str) -> str:
        """Returns a rule for `text`, in which whatever starts a call must go on as one."""
        form = self._form
        starts = [(form.opening + head).partition(form.trigger) for head in self._heads]
        run = self._run([after for _, trigger, after in starts if trigger])
        lead = self._rules.text_through(*form.triggers, text=text)
        if self._several:
            return f"({lead} {run})* {text}"
        return f"{text} | {lead} {run}"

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
