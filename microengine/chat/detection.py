"""Finds the forms in which a template's model writes its calls and its reasoning."""

import json
import os
from collections.abc import Collection

from ..outputs import ToolCall, join_calls
from . import probes
from .forms import (
    NAME,
    REASONING_FORMATS,
    TOOL_CALL_FORMATS,
    JsonObject,
    ReasoningFormat,
    ToolCallFormat,
)
from .parser import ParserConfig, ReplyParser
from .probes import WORD
from .renderer import WITH_TOOLS, Renderer, Setting
from .repairs import REASONING_KEYS, SHORT_IDS, can_write

THINKING_SWITCHES = ("enable_thinking", "thinking")


def written_form(renderer: Renderer) -> ToolCallFormat | None:
    """Returns the form under which a call that the template writes reads as the same call."""
    reply = renderer.probe("uct").removeprefix(renderer.probe("u"))
    forms = [form for form in TOOL_CALL_FORMATS if _reads_probe(form, reply)]
    if not forms and (own := _own_form(renderer)) and _reads_probe(own, reply):
        forms = [own]
    if not renderer.lists_tools:  # we then show an example, and can write only JSON
        forms = [form for form in forms if isinstance(form.arguments, JsonObject)]
    return max(forms, key=lambda form: _is_spelled_so(form, reply), default=None)


def named_form(renderer: Renderer, added_tokens: Collection[str]) -> ToolCallFormat | None:
    """Returns the form whose trigger a prompt with tools holds, or failing that the vocabulary."""
    forms = [form for form in TOOL_CALL_FORMATS if can_write(form) and not form.stands_alone]
    text = renderer.probe("u") + renderer.probe("uct")
    in_text = [form for form in forms if form.trigger in text]
    in_vocabulary = [form for form in forms if form.trigger in added_tokens]
    return next(iter(in_text + in_vocabulary), None)


def _own_form(renderer: Renderer) -> ToolCallFormat | None:
    """Reads a form that is not in our table, if its calls are a name and then a JSON object."""
    setting = WITH_TOOLS._replace(add_generation_prompt=False)
    user, answer = probes.conversation("ua")
    before, _, after = renderer.probe([user, answer | {"content": WORD}], setting).partition(WORD)

    def between_arguments(letters: str) -> list[str]:
        text = renderer.probe(SHORT_IDS.apply(probes.conversation(letters)), setting)
        run = text.removeprefix(_shared_start(text, before)).removesuffix(after)
        return run.replace(probes.TOOL_NAME, NAME).strip().split(json.dumps(probes.ARGUMENTS))

    single = between_arguments("uc")
    if len(single) != 2 or single[0].count(NAME) != 1:
        return None
    start, end = single
    trigger = start.partition(NAME)[0].strip()
    if not trigger or not trigger.strip(' \n{["'):
        return None
    form = ToolCallFormat(
        "the template's own", (start,), JsonObject(), end, trigger, separator=None
    )

    # What lies between two calls tells one call's brackets from those of the whole run.
    pair = between_arguments("up")
    if len(pair) != 3:
        return form
    closing = _shared_start(end, pair[1])
    rest = pair[1].removeprefix(closing)
    head = _shared_start(start[::-1], rest[::-1])[::-1]
    if NAME not in head:
        return None
    return form._replace(
        heads=(head,),
        closing=closing,
        opening=start.removesuffix(head),
        separator=rest.removesuffix(head),
        ending=end.removeprefix(closing),
    )


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)


def _reads_probe(form: ToolCallFormat, reply: str) -> bool:
    schemas = {probes.TOOL_NAME: probes.TOOLS[0]["function"]["parameters"]}
    pieces = ReplyParser(ParserConfig(None, form, schemas)).push(reply, last=True)
    calls = join_calls(piece for piece in pieces if isinstance(piece, ToolCall))
    return [call.arguments for call in calls] == [json.dumps(probes.ARGUMENTS)]


def _is_spelled_so(form: ToolCallFormat, reply: str) -> bool:
    """Tells forms apart that differ only in their spacing."""
    phrases = [part for part in form.arguments if isinstance(part, str)]
    return all(each in reply for each in [form.heads[0].replace(NAME, probes.TOOL_NAME), *phrases])


def thinking_prompts(renderer: Renderer) -> list[str]:
    """Returns a prompt with thinking on, and one with it off."""
    settings = [Setting(variables=dict.fromkeys(THINKING_SWITCHES, on)) for on in (True, False)]
    return [renderer.probe("u", setting) for setting in settings]


def find_thought(renderer: Renderer) -> ReasoningFormat | None:
    """Returns the form of reasoning that the template writes or removes.

    The vocabulary is no evidence: models that never think share it with ones that do.
    """
    texts = [renderer.probe_reasoning(REASONING_KEYS), *thinking_prompts(renderer)]
    found = [each for each in REASONING_FORMATS if any(each.opening in text for text in texts)]
    for thought in REASONING_FORMATS:
        turns = probes.conversation("uau")
        turns[1]["content"] = f"{thought.opening}{WORD}{thought.closing}Answer."
        text = renderer.probe(turns, Setting())
        if "Answer." in text and WORD not in text:
            found.append(thought)
    return next(iter(found), None)
