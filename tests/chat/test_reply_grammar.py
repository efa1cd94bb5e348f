"""Whatever a grammar lets through must parse to a call that jsonschema accepts."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from typing import Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from chatting import tool
from microengine import InvalidInputError, ToolCall
from microengine.chat.forms import TOOL_CALL_FORMATS
from microengine.chat.grammar import reply_grammar
from microengine.chat.parser import ParserConfig, ReplyParser
from microengine.chat.tools import ToolChoice, read_tools
from microengine.outputs import join_calls

BYTES = LLTokenizer("byte")
REQUIRED = ToolChoice(mode="required", parallel=False)
every_form = pytest.mark.parametrize("form", TOOL_CALL_FORMATS, ids=lambda form: form.name)


class Side(enum.Enum):
    PORT = "port"
    STARBOARD = "7"


class Rope(pydantic.BaseModel):
    side: Side
    next: "Rope | None" = None


class Berth(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^[A-C]\d$")
    note: str | None = pydantic.Field(None, min_length=1, max_length=3)
    depth: int = pydantic.Field(ge=3, le=9)
    kind: Literal["a", 1]
    day: datetime.date
    ropes: list[Rope] = []
    loads: dict[Side, bool] = {}
    tags: set[bool] = set()
    price: decimal.Decimal | None = None
    chart: pathlib.Path | None = None
    id: uuid.UUID | None = None


def grammar_for(form, tools, choice=REQUIRED):
    tools = read_tools(tools)
    expected = ParserConfig(None, form, {each.name: each.parameters for each in tools})
    return expected, reply_grammar(expected, tools, choice, None, may_think=False)


def wander(grammar, rng, ends):
    """Returns a random text of the grammar. It tries to write one of `ends` now and then."""
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    text = b""
    while not matcher.is_accepting():
        wanted = list(rng.choice(ends).encode())
        if rng.random() < 0.7 or matcher.validate_tokens(wanted) < len(wanted):
            bias = matcher.compute_logit_bias()
            wanted = [rng.choice([byte for byte in range(255) if bias[byte]])]
        assert matcher.consume_tokens(wanted), matcher.get_error()
        text += bytes(wanted)
    return text.decode()


def random_arguments(form, parameters, count, strict=True):
    expected, grammar = grammar_for(form, [tool("f", parameters, strict=strict)])
    style = form.arguments
    ends = ['"', "}", "]", ",", "null", *(part for part in style if part and isinstance(part, str))]
    ends.append(getattr(style, "padding", "") + getattr(style, "after_value", ")"))
    rng = random.Random(0)
    for _ in range(count):
        text = wander(grammar, rng, ends)
        pieces = ReplyParser(expected).push(text, last=True)
        assert all(isinstance(piece, ToolCall) for piece in pieces), text
        (call,) = join_calls(pieces)
        yield json.loads(call.arguments)


@pytest.mark.grid
@every_form
def test_a_strict_call_fits_what_pydantic_wrote(form):
    schema = Berth.model_json_schema()
    schema["properties"]["tags"]["maxItems"] = 1  # uniqueItems is only a hint
    keys = set()
    for arguments in random_arguments(form, schema, 25):
        jsonschema.validate(
            arguments, schema, format_checker=jsonschema.FormatChecker(["date", "uuid"])
        )
        keys |= arguments.keys()
    assert {"code", "depth", "kind", "day"} < keys <= schema["properties"].keys()


@every_form
def test_a_strict_tool_takes_only_the_arguments_that_it_declares(form):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}}
    assert {key for each in random_arguments(form, schema, 20) for key in each} == {"on"}
    assert list(random_arguments(form, {"type": "object"}, 3)) == [{}] * 3


UNENFORCEABLE = [
    {"type": "object", "propertyNames": {"not": {"const": "a"}}},
    {"type": "string", "pattern": "^(?=a)b"},
    {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    {"$ref": "#/nowhere"},
    {"type": "wide"},
]


@every_form
@pytest.mark.parametrize("value", UNENFORCEABLE)
def test_only_a_strict_tool_is_refused_for_its_schema(form, value):
    schema = {"type": "object", "properties": {"x": value}, "required": ["x"]}
    with pytest.raises(InvalidInputError, match="the schema of 'f' cannot be enforced") as caught:
        grammar_for(form, [tool("f", schema, strict=True)])
    assert caught.value.param == "tools" and "start:" not in str(caught.value)
    assert all(isinstance(each, dict) for each in random_arguments(form, schema, 2, strict=False))


@every_form
def test_on_auto_any_text_may_come_but_a_call_must_fit(form):
    _, grammar = grammar_for(form, [tool("f", strict=True)], ToolChoice())

    def takes(text):
        matcher = LLMatcher(BYTES, grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    _, only_call = grammar_for(form, [tool("f")])
    call = wander(only_call, random.Random(0), ["}"])
    assert takes("Hello <b>.") and takes(call) and takes("")
    assert not takes(form.trigger + "junk")


def test_as_many_tools_as_a_request_may_have_in_the_form_with_the_most_heads():
    form = max(TOOL_CALL_FORMATS, key=lambda form: len(form.heads))
    _, grammar = grammar_for(form, [tool(f"f{index}") for index in range(512)])
    assert wander(grammar, random.Random(0), ["}"]).endswith("{}")


def test_what_zod_writes():
    email = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
    record = {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": {"const": 1},
    }
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "to": {"type": "string", "format": "email", "pattern": email},
            "seen": record,
        },
        "required": ["to", "seen"],
    }
    for arguments in random_arguments(TOOL_CALL_FORMATS[0], schema, 5):
        jsonschema.validate(arguments, schema)
