"""The Responses and Messages APIs, through the official clients and the Agents SDK."""

import asyncio
import base64
import json
import random

import agents
import anthropic
import openai
import pydantic
import pytest

from chatting import CITY, TIME, WEATHER, say, saying, tool, with_tokens
from family_cases import media_bytes
from serving import HI, serving

THOUGHT = "<think>\nHm.\n</think>\n\n"
FUNCTIONS = [
    {"type": "function", "name": "weather", "parameters": CITY},
    {"type": "function", "name": "time"},
]
CLAUDES = [
    {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
    {"name": "time", "input_schema": {"type": "object"}},
]
ASK = {"model": "tiny", "max_tokens": 32000}


class Place(pydantic.BaseModel):
    city: str


def claude_for(server, key="none"):
    return anthropic.Anthropic(
        base_url=str(server.http.base_url), api_key=key, max_retries=0, timeout=60
    )


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    folder = with_tokens(
        tiny(vocab_size=320, max_position_embeddings=4096),
        tmp_path_factory.mktemp("m"),
        "qwen3",
        tags,
    )
    with serving(folder, {"max_model_len": 4096, "max_num_batched_tokens": 512}) as server:
        server.claude = claude_for(server)
        yield server


@pytest.fixture
def script(server, monkeypatch):
    def script(*texts):
        inputs = server.internals.inputs
        monkeypatch.setattr(inputs, "default_params", saying(inputs.tokenizer, *texts))

    return script


@pytest.fixture
def prompts(server, monkeypatch):
    """The text of each prompt that the server has run."""
    inputs = server.internals.inputs
    make_requests = inputs.requests
    seen = []

    def requests(call, *arguments):
        seen.extend(inputs.tokenizer.decode(each.prompt.token_ids) for each in call)
        return make_requests(call, *arguments)

    monkeypatch.setattr(inputs, "requests", requests)
    return seen


def without_ids(items):
    random_keys = {"id", "call_id", "signature", "parsed_arguments", "parsed_output"}
    return [
        item.model_dump(exclude=random_keys, exclude_none=True, warnings=False) for item in items
    ]


def respond(server, **body):
    """Returns a whole response, after checking a stream against it and against the SDK's types."""
    body = {"model": "tiny", "input": "Hi"} | body
    raw = server.http.post("/v1/responses", json=body).json()
    whole = openai.types.responses.Response.model_validate(raw | {"tools": []})
    events = list(server.client.responses.create(stream=True, **body))
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for event in events[2:-1]:
        adapter.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"

    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert without_ids(done) == without_ids(whole.output)
    for item in done:
        deltas = [
            each.delta
            for each in events
            if each.type.endswith(".delta") and each.item_id == item.id
        ]
        text = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert "".join(deltas) == (text or item.content[0].text)
    return whole


def message(server, **body):
    body = ASK | {"messages": HI} | body
    whole = anthropic.types.Message.model_validate(server.claude.messages.create(**body).to_dict())
    with server.claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed.content) == without_ids(whole.content)
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_one_greedy_prompt_gives_one_text_on_all_three(server):
    system = say("system", "Be brief.")
    chat = server.client.chat.completions.create(
        model="tiny", messages=[system, *HI], temperature=0, max_tokens=24
    )
    response = respond(server, instructions="Be brief.", temperature=0, max_output_tokens=24)
    claudes = message(server, system="Be brief.", max_tokens=24, extra_body={"temperature": 0})
    assert chat.choices[0].message.content == response.output_text == claudes.content[0].text
    assert (response.status, claudes.stop_reason) == ("incomplete", "max_tokens")

    count = server.claude.messages.count_tokens(model="tiny", system="Be brief.", messages=HI)
    usage = claudes.usage
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert count.input_tokens == chat.usage.prompt_tokens == response.usage.input_tokens


def test_reasoning_text_and_calls(server, script):
    script(f"{THOUGHT}Let me look.\n{WEATHER}\n{TIME}")
    response = respond(server, tools=FUNCTIONS)
    thought, text, weather, time = response.output
    assert (thought.content[0].text, text.content[0].text) == ("Hm.", "Let me look.")
    assert (weather.name, weather.arguments, time.arguments) == (
        "weather",
        '{"city": "São Paulo"}',
        "{}",
    )
    assert response.usage.output_tokens_details.reasoning_tokens == 6

    claudes = message(server, tools=CLAUDES)
    thought, text, weather, time = claudes.content
    assert (thought.thinking, text.text, claudes.stop_reason) == ("Hm.", "Let me look.", "tool_use")
    assert (weather.name, weather.input, time.input) == ("weather", {"city": "São Paulo"}, {})

    with server.client.chat.completions.stream(
        model="tiny",
        messages=HI,
        tools=[tool("weather", CITY, strict=True), tool("time", strict=True)],
    ) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments for call in calls] == [{"city": "São Paulo"}, {}]


def test_tool_choice(server, script):
    script(f"{TIME}\n{TIME}")
    for choice, names in [
        ({"type": "function", "name": "weather"}, ["weather"]),
        ({"type": "allowed_tools", "mode": "required", "tools": FUNCTIONS[1:]}, ["time", "time"]),
    ]:
        response = respond(server, tools=FUNCTIONS, tool_choice=choice, temperature=0)
        assert [item.name for item in response.output] == names
    assert len(respond(server, tools=FUNCTIONS, parallel_tool_calls=False).output) == 1

    one = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.name for block in message(server, tools=CLAUDES, tool_choice=one).content] == [
        "time"
    ]
    none = message(
        server, tools=CLAUDES, tool_choice={"type": "none"}, extra_body={"temperature": 0}
    )
    assert none.stop_reason == "end_turn"


def test_a_call_that_is_cut_off_says_so(server, script):
    script(WEATHER)
    (item,) = respond(server, tools=FUNCTIONS, max_output_tokens=46).output
    assert (item.status, item.arguments) == ("incomplete", '{"city": "S')
    claudes = server.claude.messages.create(model="tiny", messages=HI, tools=CLAUDES, max_tokens=46)
    assert claudes.stop_reason == "max_tokens"
    assert claudes.content[0].input == {"invalid_json": '{"city": "S'}


def test_structured_output_through_the_helpers(server, script):
    script(THOUGHT + '{"city": "Oslo"}')
    responses = server.client.responses
    assert responses.parse(model="tiny", input="Hi", text_format=Place).output_parsed.city == "Oslo"
    with responses.stream(model="tiny", input="Hi", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed.city == "Oslo"
    messages = server.claude.messages
    assert messages.parse(messages=HI, output_format=Place, **ASK).parsed_output.city == "Oslo"
    with messages.stream(messages=HI, output_format=Place, **ASK) as stream:
        assert stream.get_final_message().parsed_output.city == "Oslo"


def test_what_codex_sends(server, script, prompts):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "definition": "start: X"},
    }
    group = {"type": "namespace", "name": "sea", "description": "", "tools": FUNCTIONS[1:]}
    items = [
        say("developer", [{"type": "input_text", "text": "Take care."}], type="message"),
        {"type": "additional_tools", "tools": [patch]},
        say("user", [{"type": "input_text", "text": "Fix it."}]),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Why?"}],
        },
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "old patch"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "It failed."},
    ]
    hints = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    new_patch = TIME.replace("time", "patch").replace("{}", '{"input": "a\\nb"}')
    script(TIME.replace("time", "sea__time") + new_patch)
    tools = [group, {"type": "web_search"}]
    first, second = respond(
        server, input=items, tools=tools, reasoning={"effort": "high"}, **hints
    ).output
    assert (first.namespace, first.name, second.type, second.input) == (
        "sea",
        "time",
        "custom_tool_call",
        "a\nb",
    )
    assert all(
        each in prompts[0] for each in ("Take care.", "Why?", "old patch", "It failed.", "start: X")
    )


def test_what_claude_code_sends(server, script, prompts):
    script("1, 2. Done")
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: 7", "Be brief.")
    ]
    use = {"type": "tool_use", "id": "a", "name": "time", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No clock.", "is_error": True}
    messages = [*HI, say("assistant", [use]), say("user", [result]), say("system", "Hurry.")]
    reply = message(
        server,
        system=system,
        messages=messages,
        tools=[*CLAUDES, {"type": "web_search_20250305", "name": "web_search"}],
        stop_sequences=["."],
        thinking={"type": "disabled"},
        extra_query={"beta": "true"},
        extra_body={"context_management": {"edits": []}},
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "1, 2",
        "stop_sequence",
        ".",
    )
    assert "billing" not in prompts[0] and "The tool failed.\n\nNo clock." in prompts[0]
    assert prompts[0].endswith("Hurry.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")

    message(server, messages=[*HI, say("assistant", "I count:")])
    assert prompts[-1].endswith("I count:")


def test_only_the_billing_line_of_a_system_text_is_dropped(server, script, prompts):
    script("Yes.")
    message(server, system="x-anthropic-billing-header: cc_version=2; cch=7;\nBe brief.")
    assert prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_the_agents_sdk_completes_a_tool_loop(server, script, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", str(server.client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Finds the weather."""
        asked.append(city)
        return "Rain."

    @agents.function_tool
    def time() -> str:
        asked.append("time")
        return "Noon."

    async def run():
        agent = agents.Agent(name="sailor", model="tiny", tools=[weather, time], output_type=Place)
        whole = await agents.Runner.run(agent, "Hi")
        result = agents.Runner.run_streamed(agent, "Hi")
        async for _ in result.stream_events():
            pass
        return whole.final_output, result.final_output

    script(THOUGHT + WEATHER, TIME, '{"city": "Oslo"}')
    assert asyncio.run(run()) == (Place(city="Oslo"),) * 2
    assert asked == ["São Paulo", "time"] * 2


def chat_turn(server, history, turn):
    reply = server.client.chat.completions.create(
        model="tiny", messages=history, tools=[tool("time")]
    )
    said = reply.choices[0].message
    history += [said, say("tool", f"{turn} o'clock", tool_call_id=said.tool_calls[0].id)]
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def responses_turn(server, history, turn):
    reply = server.client.responses.create(model="tiny", input=history, tools=FUNCTIONS)
    result = {
        "type": "function_call_output",
        "call_id": reply.output[-1].call_id,
        "output": str(turn),
    }
    history += [*reply.output, result]
    return reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def messages_turn(server, history, turn):
    system = [{"type": "text", "text": f"x-anthropic-billing-header: {turn}"}]
    reply = server.claude.messages.create(system=system, messages=history, tools=CLAUDES, **ASK)
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": str(turn)}
    history += [say("assistant", reply.content), say("user", [result])]
    cached = reply.usage.cache_read_input_tokens
    return reply.usage.input_tokens + cached, cached


@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
def test_each_of_ten_turns_finds_its_history_in_the_cache(server, script, take_turn):
    script(THOUGHT + TIME)
    history = list(HI)
    earlier, _ = take_turn(server, history, 0)
    for turn in range(1, 10):
        length, cached = take_turn(server, history, turn)
        assert cached > earlier  # the last prompt, and the reply to it
        earlier = length


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [say("user", [{"type": "input_file"}])]}, "input[0].content[0]"),
        ({"input": []}, "input"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_responses_refuses_by_name(server, body, param):
    reply = server.http.post("/v1/responses", json={"input": "Hi"} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert param in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"messages": [say("user", [{"type": "tool_use"}])]}, "messages[0].content[0]"),
        ({"messages": [say("user", "a" * 5000)]}, "prompt is too long"),
    ],
)
def test_messages_refuses_by_name(server, body, cause):
    reply = server.http.post("/v1/messages", json=ASK | {"messages": HI} | body)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert cause in reply.json()["error"]["message"]


SEARCHED = [{"type": "tool_reference", "tool_name": "time"}]
RICH_BODIES = {
    "responses": {
        "max_output_tokens": 2,
        "input": [
            say("user", [{"type": "input_text", "text": "Hi"}]),
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "time", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "Noon."},
            {"type": "additional_tools", "tools": FUNCTIONS[1:]},
        ],
        "tools": [
            FUNCTIONS[0] | {"strict": True},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "weather"}]},
        "text": {"format": {"type": "json_schema", "schema": CITY}},
        "reasoning": {"effort": "low"},
    },
    "messages": {
        "max_tokens": 2,
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            say("user", [{"type": "document", "source": {"type": "text", "data": "Tides."}}]),
            say("assistant", [{"type": "thinking", "thinking": "Hm."}]),
            say("assistant", [{"type": "tool_use", "id": "1", "name": "time", "input": {}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "1", "content": SEARCHED}]),
        ],
        "tools": CLAUDES,
        "tool_choice": {"type": "any"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": CITY}},
    },
}


def places_in(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.grid
@pytest.mark.parametrize("route", RICH_BODIES)
def test_a_body_with_any_value_replaced_gets_a_200_or_a_400(server, route):
    rng = random.Random(0)
    assert server.http.post(f"/v1/{route}", json=RICH_BODIES[route]).status_code == 200
    for _ in range(400):
        body = json.loads(json.dumps(RICH_BODIES[route]))
        holder, key = rng.choice(list(places_in(body))[1:])  # the first bounds the reply
        holder[key] = rng.choice([None, 0, True, "", "x", [], {}, [{}], [[]], {"a": 1}])
        assert server.http.post(f"/v1/{route}", json=body).status_code in (200, 400), body


def test_a_failure_in_a_stream_reaches_each_client(server, monkeypatch):
    inputs = server.internals.inputs
    failing = inputs.default_params.replace(logits_processors=[lambda output, logits: 1 / 0])
    monkeypatch.setattr(inputs, "default_params", failing)
    *_, last = server.client.responses.create(model="tiny", input="Hi", stream=True)
    assert last.type == "response.failed" and "division" in last.response.error.message
    with pytest.raises(anthropic.APIStatusError, match="division"):
        list(server.claude.messages.create(messages=HI, stream=True, **ASK))


def test_keys_models_and_unknown_routes(tiny):
    with serving(tiny(), api_key="secret", served_model_name="org/tiny") as server:
        with pytest.raises(anthropic.AuthenticationError) as caught:
            claude_for(server, "wrong").messages.create(messages=HI, **ASK)
        assert caught.value.body["error"]["type"] == "authentication_error"

        claude = claude_for(server, "secret")
        client = server.client.with_options(api_key="secret")
        assert claude.models.retrieve("org/tiny").id == client.models.retrieve("org/tiny").id
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            claude.models.retrieve("other")
        with pytest.raises(openai.NotFoundError, match=r"no route '/v1/embeddings'.*/v1/responses"):
            client.embeddings.create(model="org/tiny", input="a")


def test_an_image_gives_one_reply_on_all_three(family):
    data = base64.b64encode(media_bytes("image")).decode()
    url = f"data:image/png;base64,{data}"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    with serving(
        family("qwen3_5"), {"max_model_len": 256, "max_num_batched_tokens": 256}
    ) as server:
        server.claude = claude_for(server)
        chat = server.client.chat.completions.create(
            model="tiny",
            messages=[say("user", [{"type": "image_url", "image_url": {"url": url}}])],
            temperature=0,
            max_tokens=8,
        )
        items = [say("user", [{"type": "input_image", "image_url": url}])]
        response = respond(server, input=items, temperature=0, max_output_tokens=8)
        blocks = [say("user", [{"type": "image", "source": source}])]
        claudes = message(server, messages=blocks, max_tokens=8, extra_body={"temperature": 0})
        count = server.claude.messages.count_tokens(model="tiny", messages=blocks)
    assert chat.choices[0].message.content == response.output_text == claudes.content[0].text
    assert chat.usage.prompt_tokens == response.usage.input_tokens == count.input_tokens


def test_the_batch_command_takes_tools(tiny, run, tmp_path):
    required = {"tool_choice": "required", "parallel_tool_calls": False}
    records = [
        {"messages": HI, "tools": [tool("weather", CITY)], **required},
        {"url": "/v1/responses", "body": {"input": "Hi", "tools": FUNCTIONS[:1], **required}},
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    assert run("generate", tiny(), "--input", source, "--output", tmp_path / "out.jsonl")[0] == 0
    plain, line = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert plain["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"
    assert line["response"]["body"]["output"][0]["name"] == "weather"
