"""Reasoning and calls through the Python API, from models that are told what to say."""

import asyncio
import json

import pytest

from chatting import CITY, TIME, WEATHER, say, saying, tool, with_tokens
from helpers import reply
from microengine import AsyncEngine, Engine, InvalidInputError, SamplingParams, ToolCall
from microengine.outputs import join_deltas

HI = [say("user", "Hi")]
TOOLS = [tool("weather", CITY), tool("time")]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
DEEPSEEK = [
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
IGNORES_THE_SWITCH = (
    "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
)
OSLO = (ToolCall(index=0, name="weather", arguments='{"city": "Oslo"}'),)


@pytest.fixture
def engine_for(tiny, tmp_path):
    def engine_for(template, ordinary=(), special=()):
        return Engine(with_tokens(tiny(vocab_size=320), tmp_path, template, ordinary, special))

    return engine_for


def chat(engine, text, params=None, **keys):
    """Returns the whole reply, which must be what the stream adds up to."""
    params = saying(engine.internals.inputs.tokenizer, text, temperature=0, **params or {})
    (output,) = engine.chat(HI, params, **keys)[0].outputs
    assert join_deltas(list(engine.stream(HI, params, **keys))) == output
    return output


def parts(output):
    return output.reasoning, output.text, output.tool_calls


@pytest.mark.parametrize("kind", ["ordinary", "special"])
@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_markers_count_as_tokens_or_spelled_out(engine_for, kind, spelled, tool_choice):
    engine = engine_for("qwen3", **{kind: TAGS})
    tokenizer = engine.internals.inputs.tokenizer
    text = f"<think>\nHm.\n</think>\n\n{WEATHER}\n{TIME}"
    ids = (
        [id for each in text for id in tokenizer.encode(each)]
        if spelled
        else tokenizer.encode(text)
    )
    output = chat(engine, ids, tools=TOOLS, tool_choice=tool_choice)
    assert output.token_ids[:-1] == ids
    assert (output.reasoning, output.text, output.finish_reason) == ("Hm.", "", "tool_calls")
    assert [call.name for call in output.tool_calls] == ["weather", "time"]


def test_special_tokens_are_removed_after_the_split(engine_for):
    engine = engine_for("qwen3", special=TAGS)
    text = "<think>a<|im_start|></think>b<think><|im_start|>"
    assert parts(chat(engine, text)) == ("a", "b", ())
    kept = chat(engine, text, {"skip_special_tokens": False})
    assert parts(kept) == ("a<|im_start|>", "b<think><|im_start|>", ())


@pytest.mark.parametrize(
    ("template", "tokens", "text"),
    [
        (
            "qwen3_5_think",
            {"ordinary": TAGS},
            "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n"
            "<parameter=city>\nOsaka\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "gptoss",
            {"special": HARMONY},
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            ' to=functions.weather <|constrain|>json<|message|>{"city": "Osaka"}',
        ),
        (
            "gemma4",
            {"special": GEMMA},
            '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Osaka<|"|>}<tool_call|>',
        ),
        (
            "deepseekv3",
            {"ordinary": DEEPSEEK},
            "Hm.</think>{}{}function{}weather\n```json\n".format(*DEEPSEEK)
            + '{"city": "Osaka"}\n```'
            + "".join(DEEPSEEK[3:]),
        ),
    ],
)
def test_a_strict_call_is_enforced_in_the_models_own_form(engine_for, template, tokens, text):
    engine = engine_for(template, **tokens)
    strict = [tool("weather", CITY, strict=True)]
    assert chat(engine, text, tools=TOOLS).tool_calls[0].arguments == '{"city": "Osaka"}'
    for tool_choice in ("auto", "required"):
        allowed = text.replace("Osaka", "Oslo")
        output = chat(engine, allowed, tools=strict, tool_choice=tool_choice)
        assert parts(output) == ("Hm.", "", OSLO)
        assert output.token_ids[:-1] == engine.internals.inputs.tokenizer.encode(allowed)
        assert chat(engine, text, tools=strict, tool_choice=tool_choice).tool_calls[:1] == OSLO


def test_a_stop_string_counts_only_in_the_text(engine_for):
    engine = engine_for("olmo3_think")
    call = TIME.replace("{}", '{"a": "Task:"}')
    output = chat(engine, f"Task: add.</think>Ta{call}4 Task: 5", {"stop": "Task:"}, tools=TOOLS)
    assert (output.reasoning, output.text, output.stop_reason) == ("Task: add.", "Ta4 ", "Task:")
    assert output.tool_calls[0].arguments == '{"a": "Task:"}'


@pytest.mark.parametrize(
    ("template", "before"),
    [
        ("olmo3_think", "Not {yet}.</think>\n"),
        ("qwen3", "<think>Not {yet}.</think>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Not {yet}.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
@pytest.mark.parametrize(
    "form", [{"json": CITY}, {"regex": r'\{"city": "Oslo"\}'}, {"choice": ['{"city": "Oslo"}']}]
)
def test_it_thinks_and_then_the_grammar_starts(engine_for, template, before, form):
    output = chat(engine_for(template), before + '{"city": "Osaka"}', {"structured_outputs": form})
    assert parts(output) == ("Not {yet}.", '{"city": "Oslo"}', ())


def test_with_tools_and_a_form_the_reply_is_either(engine_for):
    engine = engine_for("smollm2")
    params = {"structured_outputs": {"json": {"type": "string"}}}
    assert chat(engine, TIME, params, tools=TOOLS).tool_calls[0].name == "time"
    quoted = json.dumps("<tool_call>{'name': 'time'}")
    assert parts(chat(engine, quoted, params, tools=TOOLS)) == ("", quoted, ())


def test_the_async_engine_has_the_same_powers(tiny):
    async def run():
        async with AsyncEngine(tiny()) as engine:
            params = saying(engine.internals.inputs.tokenizer, WEATHER)
            deltas = [delta async for delta in engine.stream(HI, params, tools=TOOLS)]
            return deltas, (await engine.chat(HI, params, tools=TOOLS))[0].outputs[0]

    deltas, output = asyncio.run(run())
    assert output == join_deltas(deltas)
    assert json.loads(output.tool_calls[0].arguments) == {"city": "São Paulo"}
    assert sum(bool(delta.tool_calls) for delta in deltas) > 10


@pytest.mark.parametrize(
    ("keys", "param"),
    [
        ({"tools": [{"name": "f"}]}, "tools"),
        ({"tools": "f"}, "tools"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"documents": "text"}}, "documents"),
    ],
)
def test_bad_keywords(engine, keys, param):
    with pytest.raises(InvalidInputError) as caught:
        engine.chat(HI, **keys)
    assert caught.value.param == param


def test_tools_are_refused_with_a_plain_prompt(engine):
    with pytest.raises(InvalidInputError, match="go with messages"):
        engine.stream("Hi", tools=TOOLS)


def test_a_model_thinks_only_if_its_template_says_so(engine_for):
    engine = engine_for("smollm2", ordinary=TAGS)
    params = {"structured_outputs": {"choice": ["positive", "negative"]}}
    output = chat(engine, "<think>Hm.</think>", params)
    assert output.reasoning == "" and output.text in ("positive", "negative")
    assert parts(chat(engine, "<think>Hm.</think>Yes.")) == ("", "<think>Hm.</think>Yes.", ())


@pytest.mark.parametrize("params", [{}, {"structured_outputs": {"json": CITY}}])
@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("olmo3_think", "Hm.</think>"),  # which opens a thought whatever it is told
        ("deepseek_r1_distill", "Hm.</think>"),
        (IGNORES_THE_SWITCH, "<think>Hm.</think>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|>"),
    ],
)
def test_with_thinking_off_no_thought_comes_first(engine_for, template, wanted, params):
    engine = engine_for(template)
    params = params | {"max_tokens": 80}
    assert chat(engine, wanted, params).reasoning == "Hm."
    off = chat(engine, wanted, params, chat_template_kwargs={"enable_thinking": False})
    assert off.reasoning == ""


@pytest.mark.parametrize("kind", ["ordinary", "special"])
def test_tool_choice_none_gives_prose(engine_for, kind):
    engine = engine_for("qwen3", **{kind: TAGS})
    (result,) = engine.chat(HI, SamplingParams(max_tokens=1), tools=TOOLS, tool_choice="none")
    assert "weather" not in engine.internals.inputs.tokenizer.decode(result.prompt_token_ids)
    output = chat(engine, f"Well: {WEATHER}", tools=TOOLS, tool_choice="none")
    assert output.text.startswith("Well:") and "<tool_call>" not in output.text
    assert output.tool_calls == ()


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_start|>", "ab"), ("b<|im_start|>c", "a"), ("<|im_start|>x", "abcd")],
)
def test_a_stop_string_may_hold_a_special_token(engine_for, template, stop, text):
    engine = engine_for(template)
    said = "ab<|im_start|>cd"
    output = chat(engine, said, {"stop": stop})
    assert (output.text, output.stop_reason) == (text, stop if stop in said else None)
    params = saying(engine.internals.inputs.tokenizer, said, stop=stop)
    assert reply(engine, "Hi", params).text == text
