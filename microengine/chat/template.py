"""A chat template, and what it was found to accept and keep by rendering probes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from ..errors import InvalidInputError, one_line
from ..outputs import ToolCall, join_calls
from ..sampling.schemas import Json
from ..text.tokenizer import Tokenizer
from . import probes, repairs
from .forms import FORMS, HERMES, NAME, THOUGHTS, CallForm, JsonObject, Thought
from .parser import Expectation, ReplyParser
from .repairs import REASONING_KEYS, REPAIRS, SHORT_IDS, Repair, Turns

_ROLE_PROBES = {"system": "su", "user": "u", "assistant": "uau", "tool": "uct"}
_WORD = "Unmistakable"
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Setting(NamedTuple):
    """What the template is given besides the turns."""

    tools: Sequence[Json] = ()
    documents: Sequence[Json] = ()
    variables: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Written(NamedTuple):
    text: str
    form: CallForm  # of the calls that the text asks for


class _Fit(NamedTuple):
    """How far a conversation is rewritten."""

    spells_out_calls: bool
    repairs: Sequence[Repair]


class _CallStyle(NamedTuple):
    """How a past call is handed to the template."""

    has_text_arguments: bool = False
    no_text: str | None = ""  # the content of a turn that only calls


_CALL_STYLES = (_CallStyle(), _CallStyle(True), _CallStyle(False, None), _CallStyle(True, None))
_WITH_TOOLS = Setting(probes.TOOLS)


class Template:
    """Writes any conversation through one template, without losing any of its texts."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source

        # Each finding is used by the probes after it.
        self._needs_parts = False
        self._roles_with_parts: set[str] = set()
        self._call_style = _CallStyle()
        self._reasoning_keys: list[str] = []

        self._needs_parts = not self._keeps(probes.conversation("u"))
        self.form = self._find_form()
        self._roles_with_parts = set(filter(self._takes_parts, _ROLE_PROBES))
        self._shows_media_in_results = self._shows_medium_in_result()
        self._reasoning_keys = list(filter(self._reads_reasoning, REASONING_KEYS))
        self._lists_tools = probes.TOOL_DESCRIPTION in self._probe("u", _WITH_TOOLS)
        self._lists_documents = _WORD in self._probe("u", Setting(documents=[{"text": _WORD}]))
        self._repairs = self._find_repairs()
        self.thought = self._find_thought()

    def write(self, turns: Turns, setting: Setting) -> Written:
        """Renders a conversation, rewritten as little as it takes for every text to be kept."""
        has_no_form = self.form is None
        fits = (
            _Fit(has_no_form, ()),
            _Fit(has_no_form, self._repairs),
            _Fit(True, self._repairs),
            _Fit(True, REPAIRS),
        )
        marked = probes.marked(turns, setting.tools, setting.documents)
        marked_setting = setting._replace(tools=marked.tools, documents=marked.documents)
        problems = []
        for fit in fits:
            try:
                written = self._write(turns, setting, fit)
                if marked.is_kept_in(self._write(marked.turns, marked_setting, fit).text):
                    return written
                problems.append("it leaves some of their text out")
            except Exception as error:  # a template is a program, and may raise anything
                problems.append(one_line(error))
        message = f"the chat template refused the messages: {problems[0]}"
        raise InvalidInputError(message, "messages")

    def effort_variables(self, effort: str | None, thinks: bool | None) -> Json:
        """Returns the variables that ask for so much reasoning, if the template takes them."""
        variables: Json = {}
        if effort is not None:
            if self._probe("u", Setting(variables={"reasoning_effort": effort})):
                variables["reasoning_effort"] = effort
            thinks = effort != "none" if thinks is None else thinks
        if thinks is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, thinks)
        return variables

    def _write(self, turns: Turns, setting: Setting, fit: _Fit) -> Written:
        form = self.form or HERMES
        if fit.spells_out_calls:
            form = HERMES
            turns = repairs.spell_out_calls(turns, form)
        elif not self._shows_media_in_results:
            turns = repairs.media_after_results(turns)

        if setting.documents and not self._lists_documents:
            lines = [json.dumps(document, ensure_ascii=False) for document in setting.documents]
            turns = repairs.with_instructions(turns, "\n".join(["Documents:", *lines]))
        if setting.tools and (fit.spells_out_calls or not self._lists_tools):
            turns = repairs.with_instructions(turns, repairs.tool_guide(form, setting.tools))
            setting = setting._replace(tools=())
        elif fit.repairs:
            setting = setting._replace(tools=list(map(_with_every_key, setting.tools)))

        for repair in fit.repairs:
            turns = repair.apply(turns)
        return Written(self._render(turns, setting), form)

    def _render(self, turns: Turns, setting: Setting) -> str:
        # This is what `apply_chat_template` calls, after it has dropped every value that is None.
        rendered = render_jinja_template(
            [[self._shaped(turn) for turn in turns]],
            tools=list(setting.tools) or None,
            documents=list(setting.documents) or None,
            chat_template=self._source,
            add_generation_prompt=setting.add_generation_prompt,
            continue_final_message=setting.continue_final_message,
            **self._tokenizer.pretrained.special_tokens_map | dict(setting.variables),
        )
        return rendered[0][0]  # it gives a list of texts, and a list of their masks

    def _shaped(self, given: Json) -> Json:
        """Returns a turn with its content, calls and reasoning in the shapes that are read."""
        turn = dict(given)
        if self._needs_parts:
            turn["content"] = repairs.as_parts(turn["content"])
        elif isinstance(turn["content"], list) and turn["role"] not in self._roles_with_parts:
            turn["content"] = repairs.joined([turn["content"]], "\n")

        if "tool_calls" in turn:
            turn["content"] = turn["content"] or self._call_style.no_text
            if self._call_style.has_text_arguments:
                turn["tool_calls"] = list(map(_with_text_arguments, turn["tool_calls"]))

        reasoning = next(filter(None, map(turn.get, REASONING_KEYS)), None)
        if reasoning and self._reasoning_keys and not any(map(turn.get, self._reasoning_keys)):
            turn[self._reasoning_keys[0]] = reasoning
        return turn

    def _probe(self, turns: Turns | str, setting: Setting = _WITH_TOOLS) -> str:
        """Renders turns or a probe's letters. Returns "" if the template refuses them."""
        if isinstance(turns, str):
            turns = probes.conversation(turns)
        try:
            return self._render(turns, setting)
        except Exception:  # as above
            return ""

    def _keeps(self, turns: Turns, applied: Sequence[Repair] = ()) -> bool:
        setting = _WITH_TOOLS if _has_calls(turns) else Setting()
        marked = probes.marked(turns)
        turns = marked.turns
        for repair in applied:
            turns = repair.apply(turns)
        return marked.is_kept_in(self._probe(turns, setting))

    def _find_form(self) -> CallForm | None:
        """Returns the form under which a call that the template renders reads as the same call."""
        turns = SHORT_IDS.apply(probes.conversation("uct"))
        prompt = self._probe(turns[:1])
        lists_tools = probes.TOOL_DESCRIPTION in prompt
        for style in _CALL_STYLES:
            self._call_style = style
            text = self._probe(turns)
            reply = text.removeprefix(prompt)
            forms = [form for form in FORMS if _reads_probe(form, reply)]
            if not lists_tools:  # we then show an example, and can write only JSON
                forms = [form for form in forms if isinstance(form.arguments, JsonObject)]
            is_quoted_twice = json.dumps(json.dumps(probes.ARGUMENTS)) in reply
            if forms and not is_quoted_twice:
                return max(forms, key=lambda form: _is_spelled_so(form, reply))
        self._call_style = _CallStyle()
        return None

    def _takes_parts(self, role: str) -> bool:
        turns = SHORT_IDS.apply(probes.conversation(_ROLE_PROBES[role]))
        parts = [{"type": "text", "text": _WORD + number, "unread": "!?!"} for number in "12"]
        turns = [turn | {"content": parts} if turn["role"] == role else turn for turn in turns]
        self._roles_with_parts = {role}
        text = self._probe(turns)
        return all(part["text"] in text for part in parts) and "!?!" not in text

    def _shows_medium_in_result(self) -> bool:
        *before, result = SHORT_IDS.apply(probes.conversation("uct"))
        parts = repairs.as_parts(_WORD)
        without = self._probe([*before, result | {"content": parts}])
        shown = self._probe([*before, result | {"content": [*parts, {"type": "image"}]}])
        return "tool" in self._roles_with_parts and shown not in ("", without)

    def _reads_reasoning(self, key: str) -> bool:
        return _WORD in self._with_reasoning({key: _WORD})

    def _with_reasoning(self, reasoning: Json) -> str:
        user, call, result = SHORT_IDS.apply(probes.conversation("uct"))
        answer = {"role": "assistant", "content": "Text."} | reasoning
        after_call = self._probe([user, call | reasoning, result])
        return after_call + self._probe([user, answer], Setting(add_generation_prompt=False))

    def _find_repairs(self) -> list[Repair]:
        needed: list[Repair] = []
        for repair in REPAIRS:
            turns = probes.conversation(repair.probe)
            if _has_calls(turns) and self.form is None:
                continue
            if not self._keeps(turns, needed):
                needed.append(repair)
        return needed

    def _find_thought(self) -> Thought | None:
        """Returns the form of reasoning that the template writes or removes, or that has tokens."""
        texts = [self._with_reasoning(dict.fromkeys(REASONING_KEYS, _WORD))]
        for thinks in (True, False):
            texts.append(self._probe("u", Setting(variables=self.effort_variables(None, thinks))))

        written = [each for each in THOUGHTS if any(each.opening in text for text in texts)]
        for thought in THOUGHTS:
            turns = probes.conversation("uau")
            turns[1]["content"] = f"{thought.opening}{_WORD}{thought.closing}Answer."
            text = self._probe(turns, Setting())
            is_removed = "Answer." in text and _WORD not in text
            if is_removed or self._tokenizer.backend.token_to_id(thought.opening) is not None:
                written.append(thought)
        return next(iter(written), None)


def _has_calls(turns: Turns) -> bool:
    return any("tool_calls" in turn for turn in turns)


def _reads_probe(form: CallForm, reply: str) -> bool:
    schemas = {probes.TOOL_NAME: probes.TOOLS[0]["function"]["parameters"]}
    pieces = ReplyParser(Expectation(None, form, schemas)).push(reply, last=True)
    calls = join_calls(piece for piece in pieces if isinstance(piece, ToolCall))
    return [call.arguments for call in calls] == [json.dumps(probes.ARGUMENTS)]


def _is_spelled_so(form: CallForm, reply: str) -> bool:
    """Tells forms apart that differ only in their spacing."""
    phrases = [part for part in form.arguments if isinstance(part, str)]
    return all(each in reply for each in [form.heads[0].replace(NAME, probes.TOOL_NAME), *phrases])


def _with_text_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_every_key(tool: Json) -> Json:
    function = tool["function"]
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | defaults | function}
