"""Ways to rewrite a conversation for a template that would refuse it, or lose a part of it.

Each leaves earlier turns as they were when later ones are added, so that the prefix cache holds.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..structured_output.schemas import Json
from .forms import NAME, JsonObject, Keywords, ToolCallFormat

Turns = list[Json]
Content = str | list[Json]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
RESULT_TAGS = ("<tool_response>", "</tool_response>")
_SHORT_ID_LENGTH = 9


def as_parts(content: Content | None) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content or ""}]


def joined(contents: Iterable[Content | None], separator: str = "\n\n") -> Content:
    """Returns several contents as one, which is a string unless there are media."""
    parts = [part for content in contents for part in as_parts(content) if part.get("text") != ""]
    merged: list[Json] = []
    for is_text, run in itertools.groupby(parts, key=lambda part: "text" in part):
        if is_text:
            merged += as_parts(separator.join(part["text"] for part in run))
        else:
            merged += run
    if any("text" not in part for part in merged):
        return merged
    return "".join(part["text"] for part in merged)


def with_instructions(turns: Turns, text: str) -> Turns:
    """Adds a text to the system turn that starts the conversation, or makes it one."""
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": joined([turns[0]["content"], text])}, *turns[1:]]


def with_note_to_user(turns: Turns, text: str) -> Turns:
    """Adds a text to the user's last turn."""
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not users:
        return with_instructions(turns, text)
    last = users[-1]
    noted = turns[last] | {"content": joined([turns[last]["content"], text])}
    return [*turns[:last], noted, *turns[last + 1 :]]


def can_write(form: ToolCallFormat) -> bool:
    """Returns whether `calls_text` knows a form's arguments."""
    style = form.arguments
    return isinstance(style, JsonObject) or (isinstance(style, Keywords) and not style.quote)


def calls_text(form: ToolCallFormat, calls: Iterable[tuple[str, str]]) -> str:
    """Writes a run of calls, given the name of each and the text of its arguments."""
    texts = [form.heads[0].replace(NAME, name) + text + form.closing for name, text in calls]
    return form.opening + (form.separator or "\n").join(texts) + form.ending


def tool_guide(form: ToolCallFormat, tools: Sequence[Json]) -> str:
    """Tells a model which tools it has, and how to call one in a form whose arguments are JSON."""
    lines = [
        "You can call these functions:",
        *(_as_json(tool["function"]) for tool in tools),
        "To call one, write:",
        calls_text(form, [("<its name>", "<a JSON object>")]),
    ]
    return "\n".join(lines)


def documents_text(documents: Sequence[Json]) -> str:
    return "\n".join(["Documents:", *map(_as_json, documents)])


def calls_as_text(turns: Turns, form: ToolCallFormat) -> Turns:
    """Makes calls a part of the assistant's text."""

    def change(turn: Json) -> Json:
        functions = [call["function"] for call in turn["tool_calls"]]
        calls = [(each["name"], _arguments_text(form, each["arguments"])) for each in functions]
        content = joined([turn["content"], calls_text(form, calls)], "\n")
        return _without(turn, "tool_calls") | {"content": content}

    return [change(turn) if "tool_calls" in turn else turn for turn in turns]


def _arguments_text(form: ToolCallFormat, arguments: Json) -> str:
    style = form.arguments
    if not isinstance(style, Keywords):
        return _as_json(arguments)
    members = [f"{key}{style.equals}{_as_json(value)}" for key, value in arguments.items()]
    return style.comma.join(members) + style.end


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def results_as_user_turns(turns: Turns) -> Turns:
    plain: Turns = []
    for is_result, run in itertools.groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if not is_result:
            plain += run
            continue
        opening, closing = RESULT_TAGS
        wrapped = [[opening, turn["content"], closing] for turn in run]
        plain.append({"role": "user", "content": joined(itertools.chain(*wrapped), "\n")})
    return plain


def media_after_results(turns: Turns) -> Turns:
    """Moves the media of tools' results to a turn of the user's that follows them."""
    moved: Turns = []
    for is_result, run in itertools.groupby(turns, key=lambda turn: turn["role"] == "tool"):
        media = []
        for turn in run:
            if is_result and isinstance(turn["content"], list):
                media += [part for part in turn["content"] if "text" not in part]
                turn = turn | {"content": [part for part in turn["content"] if "text" in part]}
            moved.append(turn)
        if media:
            moved.append({"role": "user", "content": media})
    return moved


def _short_ids(turns: Turns) -> Turns:
    def shortened(holder: Json, key: str) -> Json:
        digest = hashlib.sha256(holder.get(key, "").encode()).hexdigest()
        return holder | {key: digest[:_SHORT_ID_LENGTH]}

    def change(turn: Json) -> Json:
        if "tool_calls" in turn:
            return turn | {"tool_calls": [shortened(call, "id") for call in turn["tool_calls"]]}
        return shortened(turn, "tool_call_id") if turn["role"] == "tool" else turn

    return list(map(change, turns))


def _one_call_in_a_turn(turns: Turns) -> Turns:
    """Gives each call a turn of its own, after the result of the call before it."""
    spread: Turns = []
    waiting: Turns = []
    for is_result, run in itertools.groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            places = {turn["tool_calls"][0]["id"]: place for place, turn in enumerate(waiting)}
            results = sorted(run, key=lambda turn: places.get(turn.get("tool_call_id"), -1))
            for result, call in itertools.zip_longest(results, waiting):
                spread += filter(None, [result, call])
            waiting = []
            continue
        for turn in run:
            first, *others = turn.get("tool_calls") or [None]
            spread += [*waiting, turn | {"tool_calls": [first]} if others else turn]
            waiting = [
                {"role": "assistant", "content": "", "tool_calls": [each]} for each in others
            ]
    return spread + waiting


def _text_apart_from_calls(turns: Turns) -> Turns:
    apart: Turns = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            apart.append(_without(turn, "tool_calls", *REASONING_KEYS))
            turn = turn | {"content": ""}
        apart.append(turn)
    return apart


def _one_leading_system_turn(turns: Turns) -> Turns:
    leading = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    return [_merged(leading), *turns[len(leading) :]] if leading else turns


def _no_later_system_turn(turns: Turns) -> Turns:
    leading = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    return leading + _no_system_turn(turns[len(leading) :])


def _no_system_turn(turns: Turns) -> Turns:
    """Puts each system turn at the start of the user's next one, or makes it one of the user's."""
    changed: Turns = []
    follows_system = False
    for turn in turns:
        own = turn | {"role": "user"} if turn["role"] == "system" else turn
        if follows_system and own["role"] == "user":
            own = _merged([changed.pop(), own])
        changed.append(own)
        follows_system = turn["role"] == "system"
    return changed


def _alternating(turns: Turns) -> Turns:
    """Merges neighbours of one role, and has the user speak first."""
    merged: Turns = []
    for role, group in itertools.groupby(turns, key=_role_if_plain):
        run = list(group)
        merged += [_merged(run)] if role else run
    first = 1 if merged[0]["role"] == "system" else 0
    if merged[first:] and merged[first]["role"] != "user":
        merged.insert(first, {"role": "user", "content": ""})
    return merged


def _role_if_plain(turn: Json) -> str | None:
    return None if "tool_calls" in turn or turn["role"] == "tool" else str(turn["role"])


def _merged(turns: Turns) -> Json:
    if len(turns) == 1:
        return turns[0]
    return turns[-1] | {"content": joined(turn["content"] for turn in turns)}


def _without(turn: Json, *keys: str) -> Json:
    return {key: value for key, value in turn.items() if key not in keys}


class Repair(NamedTuple):
    """A rewrite, and a conversation that fails under any template which needs it.

    A probe has a letter for each turn: `s`ystem, `u`ser, `a`ssistant, `t`ool result, a `c`all,
    `b`oth text and a call, or a `p`air of calls.
    """

    apply: Callable[[Turns], Turns]
    probe: str
    subject: str  # what it rewrites, for the start-up summary


SHORT_IDS = Repair(_short_ids, "uct", "call ids")
REPAIRS = (
    SHORT_IDS,
    Repair(_one_call_in_a_turn, "upttau", "parallel calls"),
    Repair(_text_apart_from_calls, "ubtau", "text beside calls"),
    Repair(_one_leading_system_turn, "ssu", "several system turns"),
    Repair(_no_later_system_turn, "suasu", "later system turns"),
    Repair(_no_system_turn, "suau", "any system turn"),
    Repair(_alternating, "auuaau", "repeated roles"),
)
