"""Times the parsing of one streamed tool call in each form, at two lengths."""

import json
import time

from microengine.chat.forms import NAME, TOOL_CALL_FORMATS, JsonObject, Keywords, ToolCallFormat
from microengine.chat.parser import ParserConfig, ReplyParser

LENGTHS = (10_000, 100_000)
TOKEN_CHARACTERS = 4
REPEATS = 5
LINE = 'if a < b: print("}")\n'
SCHEMAS = {"write": {"properties": {"code": {"type": "string"}}}}


def call_text(form: ToolCallFormat, code: str) -> str:
    style = form.arguments
    if isinstance(style, JsonObject):
        arguments = json.dumps({"code": code})
    elif isinstance(style, Keywords):
        value = f"{style.quote}{code}{style.quote}" if style.quote else json.dumps(code)
        arguments = f"code{style.equals}{value}{style.end}"
    else:
        arguments = f"{style.before_key}code{style.before_value}{code}{style.after_value}"
    head = form.heads[0].replace(NAME, "write")
    return f"{form.opening}{head}{arguments}{form.closing}{form.ending}"


def seconds(form: ToolCallFormat, length: int) -> float:
    text = call_text(form, LINE * (length // len(LINE)))
    parser = ReplyParser(ParserConfig(None, form, SCHEMAS))
    started = time.perf_counter()
    for start in range(0, len(text), TOKEN_CHARACTERS):
        parser.push(text[start : start + TOKEN_CHARACTERS])
    parser.push("", last=True)
    assert parser.num_whole_calls == 1
    return time.perf_counter() - started


def main() -> None:
    for form in TOOL_CALL_FORMATS:
        short, long = (min(seconds(form, length) for _ in range(REPEATS)) for length in LENGTHS)
        print(f"{form.name:14} {short * 1e3:5.1f} ms {long * 1e3:6.1f} ms {long / short:5.1f}x")


if __name__ == "__main__":
    main()
