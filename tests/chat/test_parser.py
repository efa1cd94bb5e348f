import json
import random

import pytest

from chatting import TIME
from microengine import ToolCall
from microengine.chat.forms import REASONING_FORMATS, TOOL_CALL_FORMATS
from microengine.chat.literals import as_json
from microengine.chat.parser import ParserConfig, Reasoning, ReplyParser
from microengine.outputs import join_calls

FORM = {form.name: form for form in TOOL_CALL_FORMATS}
SCHEMAS = {
    "time": {},
    "f": {
        "properties": {
            "s": {"type": "string"},
            "n": {"type": "integer"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "either": {"type": ["string", "integer"]},
            "named": {"$ref": "#/$defs/Name"},
        },
        "$defs": {"Name": {"enum": ["1", "2"]}},
    },
}
HARMONY = REASONING_FORMATS[3]


def parse(text, form="Hermes", thought=REASONING_FORMATS[0], cuts=(), **keys):
    parser = ReplyParser(ParserConfig(thought, FORM[form], SCHEMAS, **keys))
    pieces = []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        pieces += parser.push(text[start:end], last=end is None)
    calls = join_calls(piece for piece in pieces if isinstance(piece, ToolCall))
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece for piece in pieces if isinstance(piece, str)),
        [(call.name, call.arguments) for call in calls],
    )


def xml(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("Hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', {"n": 1}),
        ("Hermes", '<tool_call>{"name": "f", "parameters": {"n": 1}}</tool_call>', {"n": 1}),
        ("Hermes", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', {"n": 1}),
        ("Hermes", '<tool_call>\n{ "name":"f" }\n</tool_call>', {}),
        ("Hermes", '<tool_call>{"name": "f", "arguments": null}', {}),
        (
            "Hermes",
            TIME.replace("time", "f").replace("{}", '{"s": "</tool_call>"}'),
            {"s": "</tool_call>"},
        ),
        (
            "Hermes",
            '<tool_call>{"name": "f", "arguments": {\'s\': "a\nb", n: True,}}',
            {"s": "a\nb", "n": True},
        ),
        ("Qwen3.5", xml(s="  12\n", n=12), {"s": "  12\n", "n": 12}),
        (
            "Qwen3.5",
            xml(maybe="None", either=1, named=1),
            {"maybe": None, "either": 1, "named": "1"},
        ),
        (
            "Qwen3.5",
            xml(maybe="nullable", either="true", n="x"),
            {"maybe": "nullable", "either": "true", "n": "x"},
        ),
        (
            "Qwen3.5",
            xml(s="a</parameter>b", other="{'a': None}"),
            {"s": "a</parameter>b", "other": {"a": None}},
        ),
        ("Qwen3.5", xml(s=""), {"s": ""}),
        ("Qwen3.5", "<tool_call><function=f><parameter=s> x </parameter></function>", {"s": " x "}),
        (
            "GLM 4.7",
            "<tool_call>f<arg_key>s</arg_key><arg_value> 1</arg_value></tool_call>",
            {"s": " 1"},
        ),
        ("Llama 3", '{"name": "f", "parameters": {"s": " a "}}', {"s": " a "}),
        ("Llama 3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', {}),
        ("Mistral 7B", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}}]', {"n": 1}),
        (
            "Gemma 4",
            '<|tool_call>call:f{a:{b:[1,<|"|>x"\\<|"|>]}}<tool_call|>',
            {"a": {"b": [1, 'x"\\']}},
        ),
        ("harmony", "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", {}),
    ],
)
def test_calls(form, text, arguments):
    expected = ("", "", [("f", json.dumps(arguments))])
    assert parse(text, form) == expected
    assert parse(text, form, cuts=range(len(text))) == expected


@pytest.mark.parametrize(
    ("form", "unknown", "known"),
    [
        ("Hermes", TIME.replace("time", "timer"), TIME),
        ("GLM 4.7", "<tool_call>timer</tool_call>", "<tool_call>time</tool_call>"),
        ("OLMo 3", "<function_calls>clock()", "\ntime()</function_calls>"),
    ],
)
def test_a_call_to_an_unknown_tool_stays_text_and_spares_the_next(form, unknown, known):
    assert parse(unknown + known, form) == ("", unknown, [("time", "{}")])


def test_a_call_that_breaks_off_keeps_what_it_had():
    head = '<tool_call>{"name": "f", "arguments": '
    assert parse(head[:-3]) == ("", head[:-3], [])
    assert parse(head + '{"s": "nor') == ("", "", [("f", '{"s": "nor')])
    assert parse(head + '{"n": oops}} and') == ("", "oops}} and", [("f", '{"n": ')])


def test_bare_json_is_a_call_only_at_the_start():
    text = 'Write {"name": "f", "parameters": {}}'
    assert parse(text, "Llama 3") == ("", text, [])


def test_reasoning():
    assert parse("Let me add.</think>4", is_thinking=True) == ("Let me add.", "4", [])
    assert parse("<|channel>thought\nHm.\n<channel|>4", thought=REASONING_FORMATS[2]) == (
        "Hm.",
        "4",
        [],
    )
    messages = (
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant to=functions.time<|channel|>commentary json<|message|>{}"
    )
    assert parse(messages, "harmony", HARMONY) == ("Hm.", "One moment.", [("time", "{}")])


def test_json_reads_as_pythons_does():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices('a"\\\n/é😀\0 ', k=rng.randint(0, 5)))
        choices = [text, rng.random() * 1e20, -rng.randint(0, 99), True, None]
        if depth:
            choices += [[value(depth - 1) for _ in range(2)], {text: value(depth - 1)}, [], {}]
        return rng.choice(choices)

    for _ in range(500):
        given = value(3)
        spelled = json.dumps(given, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        assert as_json(spelled) == json.dumps(given, ensure_ascii=False)
    assert [as_json(each) for each in ("NaN", "1.", "01", "[" * 5000)] == [None] * 4
    assert json.loads(as_json(r'"\ud800 \d"')) == r"\ud800 \d"


@pytest.mark.parametrize("form", FORM)
def test_malformed_replies_cut_at_random_give_the_same_parts_and_lose_no_text(form):
    """The words are the text. Whatever surrounds them, each must come out once."""
    rng = random.Random(form)
    phrases = [phrase.replace("{name}", "f") for phrase in FORM[form].phrases()]
    starts = [FORM[form].opening + FORM[form].heads[0].replace("{name}", "f")] * 4
    noise = [
        *"{}[]:,=\"'\\ \n<",
        '{"s": "',
        '"}',
        "s",
        "n",
        "null",
        "7",
        "\\ud83d",
        '{"arguments":',
    ]
    num_calls = 0
    for _ in range(400):
        thought = rng.choice(REASONING_FORMATS)
        pieces = rng.choices([*phrases, *starts, *thought.phrases(), *noise], k=rng.randint(0, 12))
        words = [f"Ж{index}Ж" for index in range(rng.randint(0, 3))]
        for word in words:
            pieces.insert(rng.randint(0, len(pieces)), word)
        text = "".join(pieces)
        keys = {"form": form, "thought": thought, "is_thinking": rng.random() < 0.1}

        reasoning, content, calls = whole = parse(text, **keys)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 60])))
        assert parse(text, cuts=cuts, **keys) == whole, text
        everything = reasoning + content + "".join(arguments for _, arguments in calls)
        assert [everything.count(word) for word in words] == [1] * len(words), text
        everything.encode()
        num_calls += len(calls)
    assert num_calls > 5
