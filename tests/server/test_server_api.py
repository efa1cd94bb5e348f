"""Choices, echo, structured output, tools and reasoning, through the official client."""

import json
import shutil

import jsonschema
import pydantic
import pytest
import transformers

from chatting import CITY, TIME, WEATHER, saying
from helpers import REAL_MODEL
from microengine import Engine, SamplingParams
from serving import GREEDY, HI, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "<|im_end|>", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "time"}},
]
THINKING_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{{ opening }}"
)


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), {"max_model_len": 1024}) as server:
        yield server


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    """Like Qwen3's, its tags are tokens of their own and its template knows them."""
    folder = shutil.copytree(tiny(vocab_size=320), tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    with serving(folder, {"max_model_len": 1024, "chat_template": THINKING_TEMPLATE}) as server:
        yield server


@pytest.fixture
def script(monkeypatch):
    """Makes a server's model want to say a text, and then to stop."""

    def script(server, text):
        inputs = server.internals.inputs
        monkeypatch.setattr(inputs, "default_params", saying(inputs.tokenizer, text))

    return script


def joined_parts(messages):
    """The reasoning, content and calls of a whole message, or of a stream's deltas."""
    reasoning = "".join(getattr(message, "reasoning_content", None) or "" for message in messages)
    content = "".join(message.content or "" for message in messages)
    calls = []
    for call in (call for message in messages for call in message.tool_calls or ()):
        if call.id:
            calls.append([call.function.name, ""])
        assert getattr(call, "index", len(calls) - 1) == len(calls) - 1
        calls[-1][1] += call.function.arguments
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def both_ways(server, **call):
    """Reasoning, content, calls and finish reason, which must be the same streamed and not."""
    call = {"messages": HI, **GREEDY} | call
    create = server.client.chat.completions.create
    (whole,) = create(**call).choices
    chunks = [chunk.choices[0] for chunk in create(stream=True, **call)]

    reasoning, content, calls = joined_parts([whole.message])
    assert joined_parts([chunk.delta for chunk in chunks]) == (reasoning, content, calls)
    assert whole.finish_reason == chunks[-1].finish_reason
    return reasoning, content, calls, whole.finish_reason


def test_n_choices_of_several_prompts(server, tiny):
    response = server.client.completions.create(
        model="tiny", prompt=["ab", "cde"], n=3, seed=1, max_tokens=5
    )
    results = Engine(tiny()).generate(["ab", "cde"], SamplingParams(n=3, seed=1, max_tokens=5))
    expected = [output.text for result in results for output in result.outputs]
    assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(expected))
    assert response.usage.prompt_tokens == 5
    stream = server.client.chat.completions.create(messages=HI, n=2, stream=True, **GREEDY)
    chunks = [chunk.choices[0] for chunk in stream]
    for index in range(2):
        assert next(chunk.delta.role for chunk in chunks if chunk.index == index) == "assistant"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_with_logprobs_as_lm_eval_asks(server, tiny, max_tokens):
    prompts = [[257, 64, 65, 127, 102] * 7, [66]]
    call = {
        "prompt": prompts,
        "echo": True,
        "logprobs": 1,
        "n": 2,
        "max_tokens": max_tokens,
        "logit_bias": {"258": 100},
    }
    choices = server.client.completions.create(**call, **GREEDY).choices
    scored = Engine(tiny()).generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=1))
    stream = server.client.completions.create(stream=True, **call, **GREEDY)
    chunks = [chunk.choices[0] for chunk in stream]
    for choice in choices:
        logprobs = choice.logprobs
        _, *entries = scored[choice.index // 2].prompt_logprobs
        assert choice.text == ["<|im_start|>abé" * 7, "c"][choice.index // 2]
        assert len(logprobs.tokens) == 1 + len(entries) + max_tokens  # the last is EOS
        expected = [None, *(entry.logprob for entry in entries)]
        assert logprobs.token_logprobs[: len(expected)] == expected
        pairs = zip(logprobs.top_logprobs[1:], logprobs.tokens[1:], strict=True)
        assert [top[token] for top, token in pairs] == logprobs.token_logprobs[1:]
        own = [(chunk.text, chunk.logprobs) for chunk in chunks if chunk.index == choice.index]
        assert own == [(choice.text, logprobs)]
    assert choices[0].logprobs.text_offset[:6] == [0, 12, 13, 14, 14, 15]


def test_a_prompt_that_fills_the_context_can_only_be_scored(server):
    def status(length, max_tokens):
        body = {"prompt": [1] * length, "max_tokens": max_tokens, "echo": True, "logprobs": 0}
        return server.http.post("/v1/completions", json=body).status_code

    assert status(1023, 1) == 200
    assert status(1024, 1) == 400
    assert status(1024, 0) == 200
    assert status(1025, 0) == 400


def test_vllms_extra_fields(server):
    body = {
        "prompt": "abc",
        "guided_choice": ["x", "y"],
        "prompt_logprobs": 1,
        "stop": "x",
        "logit_bias": {"87": 100},
    }
    (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["stop_reason"], choice["prompt_logprobs"][0]) == ("", "x", None)
    assert choice["prompt_logprobs"][1]["65"]["decoded_token"] == "b"


def test_tokenize_and_detokenize(server):
    reply = server.http.post("/tokenize", json={"prompt": "hé<|im_end|>" * 500}).json()
    assert (reply["count"], reply["max_model_len"]) == (2000, 1024)
    detokenized = server.http.post("/detokenize", json={"tokens": reply["tokens"][:4]})
    assert detokenized.json() == {"prompt": "hé<|im_end|>"}

    count = server.http.post("/tokenize", json={"messages": HI}).json()["count"]
    chat = server.client.chat.completions.create(messages=HI, max_tokens=1, **GREEDY)
    assert count == chat.usage.prompt_tokens
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


@pytest.mark.slow
def test_response_format_and_a_required_tool_on_the_real_model():
    class Capital(pydantic.BaseModel):
        city: str

    ask = [{"role": "user", "content": "What is the weather in Oslo, the capital of Norway?"}]
    with serving(REAL_MODEL, {"max_model_len": 512, "max_num_batched_tokens": 512}) as server:
        parsed = server.client.chat.completions.parse(
            messages=ask, response_format=Capital, **GREEDY
        )
        assert "Oslo" in parsed.choices[0].message.parsed.city
        _, content, _, _ = both_ways(server, response_format={"type": "json_object"})
        assert isinstance(json.loads(content), dict)
        named = {"type": "function", "function": {"name": "weather"}}
        result = both_ways(server, messages=ask, tools=TOOLS, tool_choice=named)
        assert result == ("", "", [("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.slow
@pytest.mark.parametrize("which", ["server", "thinker"])
def test_a_required_call_fits_its_schema_whatever_the_model_wants(request, which):
    server = request.getfixturevalue(which)
    names = set()
    for seed in range(24):
        settings = {
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "temperature": 2,
            "seed": seed,
            "extra_body": {
                "chat_template_kwargs": {"opening": "</think>"}
            },  # or it may think first
        }
        _, content, [(name, arguments)], reason = both_ways(server, tools=TOOLS, **settings)
        jsonschema.validate(arguments, CITY if name == "weather" else {"maxProperties": 0})
        assert (content, reason) == ("", "tool_calls")
        names.add(name)
    assert names == {"weather", "time"}


@pytest.mark.grid
@pytest.mark.parametrize("which", ["server", "thinker"])
def test_calls_that_the_model_chooses(request, script, which):
    server = request.getfixturevalue(which)
    weather = ("weather", {"city": "São Paulo"})
    said = f"Let me look.\n{WEATHER}\n{TIME}"
    script(server, said)

    result = both_ways(server, tools=TOOLS)
    assert result == ("", "Let me look.", [weather, ("time", {})], "tool_calls")
    result = both_ways(server, tools=TOOLS, parallel_tool_calls=False)
    assert result == ("", "Let me look.", [weather], "tool_calls")
    _, text, calls, _ = both_ways(server, tools=TOOLS, tool_choice="none")
    assert text.startswith("Let me look.") and "<tool_call>" not in text and calls == []

    _, cut, calls, reason = both_ways(server, tools=TOOLS, max_tokens=40)
    assert f"Let me look.\n{WEATHER}".startswith(cut) and "name" in cut
    assert (calls, reason) == ([], "length")

    script(server, WEATHER.replace("São Paulo", "Osaka"))
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert both_ways(server, tools=strict)[2] == [("weather", {"city": "Oslo"})]


def test_tools_and_their_results_reach_the_prompt_as_text(server, thinker):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
    }
    messages = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Rain<|im_end|>"})
    for each, turns, written in (
        (server, 4, '"arguments": {"city": "Oslo"}'),
        (thinker, 3, '<tool_call>{"name": "weather"'),
    ):
        body = {"messages": messages, "tools": TOOLS}
        ids = each.http.post("/tokenize", json=body).json()["tokens"]
        text = each.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
        assert ids.count(258) == turns
        assert all(part in text for part in (written, "Rain<|im_end|>", "São Paulo"))


def test_reasoning_is_split_out_only_for_a_model_that_thinks(server, thinker, script):
    script(thinker, f"<think>\nHm, {TIME}?\n</think>\n\nYes. {TIME}")
    assert both_ways(thinker, tools=TOOLS) == (f"Hm, {TIME}?", "Yes.", [("time", {})], "tool_calls")
    script(thinker, "So.</think> Done <think>")
    opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
    assert both_ways(thinker, extra_body=opened)[:2] == ("So.", "Done <think>")
    assert both_ways(thinker)[:2] == ("", "So.</think> Done <think>")
    script(server, "<think>a</think>b")
    assert both_ways(server)[:2] == ("", "<think>a</think>b")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "low", "verbosity": "low", "prompt_cache_retention": "24h"},
        {"stream": True, "stream_options": {"include_obfuscation": False}},
        {"add_special_tokens": False, "echo": False, "spaces_between_special_tokens": True},
        {"return_token_ids": False, "include_reasoning": True, "mm_processor_kwargs": {}},
        {"documents": [{"text": "Tides turn."}]},
        {"chat_template_kwargs": {"documents": [{"text": "Tides turn."}]}},
    ],
)
def test_hints_and_defaults_are_accepted(server, fields):
    body = {"messages": HI, "max_tokens": 1} | fields
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200


def test_a_top_p_of_zero_keeps_the_best_token(server):
    assert both_ways(server, top_p=0, temperature=1, max_tokens=9) == both_ways(
        server, max_tokens=9
    )


def test_a_schema_beside_json_object_is_enforced(server):
    _, content, _, _ = both_ways(server, response_format={"type": "json_object", "schema": CITY})
    jsonschema.validate(json.loads(content), CITY)


ONLY_DECLARED = CITY | {"patternProperties": {"^city$": {"type": "string"}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_object", "schema": ONLY_DECLARED}}, "response_format"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens"),
        ({"return_prompt_text": True}, "return_prompt_text"),
    ],
)
def test_an_error_names_the_field_that_was_sent(server, fields, param):
    error = server.http.post("/v1/chat/completions", json={"messages": HI} | fields).json()["error"]
    assert error["param"] == param and param in error["message"]
