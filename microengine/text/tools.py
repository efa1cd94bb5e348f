"""Writes tool calls as text: `<tool_call>` around a JSON object.

This is the form that Qwen and SmolLM3 are trained on.
"""

import json
from collections.abc import Sequence
from typing import Any

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"

Json = dict[str, Any]

_NO_ARGUMENTS: Json = {"properties": {}, "additionalProperties": False}


def template_writes_calls(template: str) -> bool:
    """Tells whether a chat template knows this form. Some put XML between the same tags."""
    return CALL_START in template and "<function=" not in template


def spell_out_tools(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """Rewrites a conversation in plain turns, for a template that does not know this form."""
    turns: list[Json] = []
    previous_role = None
    for message in messages:
        role = message["role"]
        if role == "tool":
            texts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
            if previous_role == "tool":  # some templates insist that roles alternate
                texts.insert(0, turns.pop()["content"])
            turns.append(_plain_turn(message, "user", texts))
        elif "tool_calls" in message:
            calls = [_call_text(call["function"]) for call in message["tool_calls"]]
            turns.append(_plain_turn(message, role, [message["content"], *calls]))
        else:
            turns.append(message)
        previous_role = role

    if tools:
        system_text = _tool_guide(tools)
        if turns[0]["role"] == "system":
            system_text = f"{turns.pop(0)['content']}\n\n{system_text}"
        turns.insert(0, {"role": "system", "content": system_text})
    return turns


def _plain_turn(message: Json, role: str, texts: Sequence[str]) -> Json:
    turn = message | {"role": role, "content": "\n".join(text for text in texts if text)}
    turn.pop("tool_calls", None)
    turn.pop("tool_call_id", None)
    return turn


def _call_text(function: Json) -> str:
    return f"{CALL_START}\n{json.dumps(function, ensure_ascii=False)}\n{CALL_END}"


def _tool_guide(tools: Sequence[Json]) -> str:
    """Tells a model which tools it has, and how to call one."""
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, write:",
        CALL_START,
        '{"name": <its name>, "arguments": <a JSON object>}',
        CALL_END,
    ]
    return "\n".join(lines)


def call_grammar(
    functions: Sequence[Json], *, required: bool, several: bool, json_layout: Json
) -> str:
    """Returns a Lark grammar of calls whose arguments fit their schemas.

    Unless a call is required, any text may come too.
    """
    rules = []
    alternatives = []
    for index, function in enumerate(functions):
        parameters = function.get("parameters") or _NO_ARGUMENTS
        schema = {"type": "object", "x-guidance": json_layout} | parameters
        rules.append(f"arguments_{index}: %json {json.dumps(schema)}")

        opening = f'\n{{"name": {json.dumps(function["name"])}, "arguments": '
        alternatives.append(f"{json.dumps(opening)} arguments_{index}")
    rules.append(f'call: ({" | ".join(alternatives)}) "}}\\n{CALL_END}"')

    if required:
        start = f'"{CALL_START}" call'
        if several:
            start += f' ("\\n{CALL_START}" call)*'
    else:
        start = "(lead call)* TEXT" if several else "TEXT | lead call"
        rules.append(f'lead[lazy]: TEXT "{CALL_START}"')
        rules.append("TEXT: /(?s:.)*/")
    return "\n".join([f"start: {start}", *rules])
