"""Runs a chat template on turns, which it first puts in the shapes that the template reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from ..structured_output.schemas import Json
from ..threads.cancellation import raise_if_cancelled
from . import probes, repairs
from .probes import WORD
from .repairs import REASONING_KEYS, SHORT_IDS, Repair, Turns

_MANY_TURNS = 256
_ROLE_PROBES = {"system": "su", "user": "u", "assistant": "uau", "tool": "uct"}


class Setting(NamedTuple):
    """What the template is given besides the turns."""

    tools: Sequence[Json] = ()
    documents: Sequence[Json] = ()
    variables: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class _CancellableTurn(dict[str, Any]):
    """Lets a template be stopped. Some look at every turn for each turn, which can take minutes."""

    def __getitem__(self, key: str) -> Any:
        raise_if_cancelled()
        return super().__getitem__(key)


class _CallStyle(NamedTuple):
    """How a past call is handed to the template."""

    has_text_arguments: bool = False
    no_text: str | None = ""  # the content of a turn that only calls


_CALL_STYLES = (_CallStyle(), _CallStyle(True), _CallStyle(False, None), _CallStyle(True, None))
WITH_TOOLS = Setting(probes.TOOLS)


class Renderer:
    """A template, and the shapes that it was found to read by rendering probes."""

    def __init__(self, source: str, named_tokens: Mapping[str, Any]) -> None:
        """`named_tokens` has the variables that hold a token's text, such as `eos_token`."""
        self.source = source
        self._named_tokens = dict(named_tokens)

        # Each finding is used by the probes after it.
        self._needs_parts = False
        self._roles_with_parts: set[str] = set()
        self._call_style = _CallStyle()
        self._reasoning_keys: list[str] = []

        self._needs_parts = not self.keeps(probes.conversation("u"))
        call_style = next(filter(self._writes_calls_in, _CALL_STYLES), None)
        self._call_style = call_style or _CallStyle()
        self.writes_calls = call_style is not None
        self._roles_with_parts = set(filter(self._takes_parts, _ROLE_PROBES))
        self._reasoning_keys = list(filter(self._reads_reasoning, REASONING_KEYS))
        self.shows_media_in_results = self._shows_medium_in_result()
        self.lists_tools = probes.TOOL_DESCRIPTION in self.probe("u")
        self.lists_documents = WORD in self.probe("u", Setting(documents=[{"text": WORD}]))

    def render(self, turns: Turns, setting: Setting) -> str:
        as_turn = _CancellableTurn if len(turns) > _MANY_TURNS else dict
        # This is what `apply_chat_template` calls, after it has dropped every value that is None.
        rendered = render_jinja_template(
            [[as_turn(self._shaped(turn)) for turn in turns]],
            tools=list(setting.tools) or None,
            documents=list(setting.documents) or None,
            chat_template=self.source,
            add_generation_prompt=setting.add_generation_prompt,
            continue_final_message=setting.continue_final_message,
            **self._named_tokens | dict(setting.variables),
        )
        return rendered[0][0]  # it gives a list of texts, and a list of their masks

    def probe(self, turns: Turns | str, setting: Setting = WITH_TOOLS) -> str:
        """Renders turns or a probe's letters. Returns "" if the template refuses them."""
        if isinstance(turns, str):
            turns = SHORT_IDS.apply(probes.conversation(turns))
        try:
            return self.render(turns, setting)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def keeps(self, turns: Turns, applied: Sequence[Repair] = ()) -> bool:
        """Returns whether every text of these turns reaches the prompt, after some repairs."""
        setting = WITH_TOOLS if probes.has_calls(turns) else Setting()
        marked = probes.marked(turns)
        turns = marked.turns
        for repair in applied:
            turns = repair.apply(turns)
        return marked.is_kept_in(self.probe(turns, setting))

    def probe_reasoning(self, keys: Sequence[str]) -> str:
        """Renders a call and an answer that have reasoning under these keys."""
        reasoning = dict.fromkeys(keys, WORD)
        user, call, result = SHORT_IDS.apply(probes.conversation("uct"))
        answer = {"role": "assistant", "content": "Text."} | reasoning
        after_call = self.probe([user, call | reasoning, result])
        return after_call + self.probe([user, answer], Setting(add_generation_prompt=False))

    def default_system_prompt(self, setting: Setting) -> str | None:
        """Returns the prompt up to the end of the system text that the template writes unasked."""
        setting = setting._replace(add_generation_prompt=True, continue_final_message=False)
        user = probes.conversation("u")
        without = self.probe(user, setting)
        given = self.probe([{"role": "system", "content": WORD}, *user], setting)
        before, found, after = given.partition(WORD)
        has_default = without.startswith(before) and without[len(before) :].endswith(after)
        if found and has_default and len(without) > len(before) + len(after):
            return without.removesuffix(after)
        return None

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

    def _writes_calls_in(self, style: _CallStyle) -> bool:
        self._call_style = style
        text = self.probe("uct")
        is_quoted_twice = json.dumps(json.dumps(probes.ARGUMENTS)) in text
        is_python = str(probes.ARGUMENTS) in text
        return probes.ARGUMENT_WORD in text and not is_quoted_twice and not is_python

    def _takes_parts(self, role: str) -> bool:
        turns = SHORT_IDS.apply(probes.conversation(_ROLE_PROBES[role]))
        parts = [{"type": "text", "text": WORD + number, "unread": "!?!"} for number in "12"]
        turns = [turn | {"content": parts} if turn["role"] == role else turn for turn in turns]
        self._roles_with_parts = {role}
        text = self.probe(turns)
        return all(part["text"] in text for part in parts) and "!?!" not in text

    def _shows_medium_in_result(self) -> bool:
        *before, result = SHORT_IDS.apply(probes.conversation("uct"))
        parts = repairs.as_parts(WORD)
        without = self.probe([*before, result | {"content": parts}])
        shown = self.probe([*before, result | {"content": [*parts, {"type": "image"}]}])
        return "tool" in self._roles_with_parts and shown not in ("", without)

    def _reads_reasoning(self, key: str) -> bool:
        return WORD in self.probe_reasoning([key])


def _with_text_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
