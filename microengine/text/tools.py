"""Tool calls as text: `<tool_call>` around a JSON object, the form that Qwen and SmolLM3 are trained on."""

import json
from collections.abc import Sequence
from typing import Any

CALL_START, CALL_END = "<tool_call>", "</tool_call>"

Json = dict[str, Any]


def template_writes_calls(template: str) -> bool:
    return CALL_START in template and "<function=" not in template


def spell_out_tools(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """The conversation in plain turns, for a template that does not know this form."""
    turns: list[Json] = []
    for index, message in enumerate(messages):
        role, parts = message["role"], [message["content"]]
        if role != "tool" and "tool_calls" not in message:
            turns.append(message)
            continue
        for call in message.get("tool_calls", ()):
            parts.append(
                f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}"
            )
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{parts[0]}\n</tool_response>"]
            if (
                index and messages[index - 1]["role"] == "tool"
            ):  # some templates insist that roles alternate
                parts.insert(0, turns.pop()["content"])
        kept = {
            key: value
            for key, value in message.items()
            if key not in ("tool_calls", "tool_call_id")
        }
        turns.append(kept | {"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = (
            f"You can call these functions:\n{listed}\nTo call one, write:\n"
            f'{CALL_START}\n{{"name": <its name>, "arguments": <a JSON object>}}\n{CALL_END}'
        )
        system = f"{turns.pop(0)['content']}\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(0, {"role": "system", "content": system + guide})
    return turns


def call_grammar(
    functions: Sequence[Json], *, required: bool, several: bool, json_layout: Json
) -> str:
    """A Lark grammar of calls whose arguments fit their schemas. Unless one is required, any text may come too."""
    rules, bodies = [], []
    for index, function in enumerate(functions):
        schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        rules.append(
            f"arguments_{index}: %json {json.dumps({'type': 'object', 'x-guidance': json_layout} | schema)}"
        )
        head = f'\n{{"name": {json.dumps(function["name"])}, "arguments": '
        bodies.append(f"{json.dumps(head)} arguments_{index}")
    rules.append(f'call: ({" | ".join(bodies)}) "}}\\n{CALL_END}"')
    if required:
        start = f'"{CALL_START}" call' + f' ("\\n{CALL_START}" call)*' * several
    else:
        start = "(lead call)* TEXT" if several else "TEXT | lead call"
        rules += [f'lead[lazy]: TEXT "{CALL_START}"', r"TEXT: /(?s:.)*/"]
    return "\n".join([f"start: {start}", *rules])
