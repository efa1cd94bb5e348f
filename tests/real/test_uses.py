"""What users do, on real models, over Python and the three APIs."""

import asyncio
import itertools
import json

import agents
import openai
import pydantic
import pytest

from chatting import say, tokenizer_of, tool
from helpers import GRANITE_3, GRANITE_4, REAL_MODEL, SMOLLM3
from microengine import Engine, SamplingParams
from microengine.outputs import join_deltas
from serving import GREEDY

pytestmark = pytest.mark.slow

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The name of the city"}},
    "required": ["city"],
}
DESCRIPTION = "Get the current weather in a city"
TOOLS = [tool("get_weather", CITY, description=DESCRIPTION)]
FUNCTIONS = [{"type": "function", **TOOLS[0]["function"], "strict": False}]
CLAUDES = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": CITY}]
WEATHER = [say("user", "What is the weather in Paris?")]
RESULT = '{"temperature_celsius": 17, "sky": "rain"}'
NO_THOUGHT = {"enable_thinking": False}


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: str


def chat(server, messages, **keys):
    keys = {"max_tokens": 64, "reasoning_effort": "none"} | keys
    return server.client.chat.completions.create(messages=messages, **GREEDY, **keys).choices[0]


def respond(server, given, **keys):
    keys = {"max_output_tokens": 64, "reasoning": {"effort": "none"}} | keys
    return server.client.responses.create(input=given, **GREEDY, **keys)


def message(server, messages, **keys):
    keys = {"max_tokens": 64, "thinking": {"type": "disabled"}} | keys
    return server.claude.messages.create(
        messages=messages, model="tiny", extra_body={"temperature": 0}, **keys
    )


class AnyModel:
    def test_the_three_apis_give_one_right_answer(self, server):
        messages = [say("user", "What is the capital of France? Answer in one sentence.")]
        text = chat(server, messages).message.content
        assert "Paris" in text
        assert respond(server, messages).output_text == text
        assert message(server, messages).content[0].text == text

    def test_a_choice_is_one_of_those_given(self, server):
        choices = ["positive", "negative"]
        messages = [say("user", "This film was dreadful.")]
        reply = chat(server, messages, max_tokens=16, extra_body={"guided_choice": choices})
        assert reply.message.content in choices

    def test_structured_output_on_the_three_apis(self, server):
        messages = [say("user", "Extract the person as JSON: Ana is 31 and lives in Lima.")]
        schema = Person.model_json_schema()
        named = {"name": "person", "schema": schema, "strict": True}
        form = {"type": "json_schema", "json_schema": named}
        text = chat(server, messages, response_format=form).message.content
        assert Person.model_validate_json(text).age == 31
        response = respond(server, messages, text={"format": {"type": "json_schema", **named}})
        assert response.output_text == text
        config = {"format": {"type": "json_schema", "schema": schema}}
        reply = message(server, messages, output_config=config)
        assert Person.model_validate_json(reply.content[0].text).age == 31

    def test_an_answer_comes_from_a_document(self, server):
        documents = [{"doc_id": 1, "title": "Harbour", "text": "The harbour gate's code is 4821."}]
        messages = [say("user", "What is the harbour gate's code?")]
        assert "4821" in chat(server, messages, extra_body={"documents": documents}).message.content

    def test_a_required_call_is_valid(self, server):
        reply = chat(
            server, WEATHER, tools=TOOLS, tool_choice="required", parallel_tool_calls=False
        )
        assert "city" in json.loads(reply.message.tool_calls[0].function.arguments)


class ToolModel(AnyModel):
    def test_a_tool_loop_in_chat_completions(self, server):
        first = chat(server, WEATHER, tools=TOOLS)
        (call,) = first.message.tool_calls
        assert first.finish_reason == "tool_calls"
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        history = [*WEATHER, first.message.to_dict(), say("tool", RESULT, tool_call_id=call.id)]
        assert "17" in chat(server, history, tools=TOOLS).message.content

    def test_a_tool_loop_in_responses(self, server):
        (call,) = respond(server, WEATHER, tools=FUNCTIONS).output
        assert json.loads(call.arguments) == {"city": "Paris"}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        history = [*WEATHER, call.to_dict(), result]
        assert "17" in respond(server, history, tools=FUNCTIONS).output_text

    def test_a_tool_loop_in_messages(self, server):
        (use,) = message(server, WEATHER, tools=CLAUDES).content
        assert use.input == {"city": "Paris"}
        result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
        history = [*WEATHER, say("assistant", [use.to_dict()]), say("user", [result])]
        assert "17" in message(server, history, tools=CLAUDES).content[0].text

    def test_tool_choice_none_gives_prose(self, server):
        reply = chat(server, WEATHER, tools=TOOLS, tool_choice="none", max_tokens=24).message
        assert not reply.tool_calls
        assert "weather" in reply.content and "get_weather" not in reply.content


@pytest.mark.large_model
class TestSmolLM2(AnyModel):
    model = REAL_MODEL


@pytest.mark.large_model
class TestGranite3(ToolModel):
    model = GRANITE_3


class TestGranite4(ToolModel):
    model = GRANITE_4

    def test_it_has_no_thought_to_escape_a_choice_by(self, server):
        keys = {"reasoning_effort": None, "extra_body": {"guided_choice": ["positive", "negative"]}}
        reply = chat(server, [say("user", "This film was dreadful.")], max_tokens=16, **keys)
        assert reply.message.content == "negative"

    def test_the_agents_sdk_calls_a_tool_and_gives_its_output_type(self, server):
        client = openai.AsyncOpenAI(base_url=server.client.base_url, api_key="none")
        agents.set_tracing_disabled(True)
        asked = []

        class Report(pydantic.BaseModel):
            city: str
            temperature_celsius: int

        @agents.function_tool
        def get_weather(city: str) -> str:
            """Get the current weather in a city"""
            asked.append(city)
            return RESULT

        agent = agents.Agent(
            name="forecaster",
            model=agents.OpenAIResponsesModel("tiny", client),
            tools=[get_weather],
            output_type=Report,
            model_settings=agents.ModelSettings(temperature=0),
        )
        result = asyncio.run(agents.Runner.run(agent, WEATHER[0]["content"]))
        assert result.final_output == Report(city="Paris", temperature_celsius=17)
        assert asked == ["Paris"]


@pytest.mark.large_model
class TestSmolLM3(ToolModel):
    model = SMOLLM3

    def test_a_budget_bounds_its_thought_on_the_three_apis(self, server):
        messages = [say("user", "Is 391 a prime? Answer in one sentence.")]
        tokenizer = server.internals.inputs.tokenizer
        extra = {"extra_body": {"thinking_token_budget": 64}, **GREEDY}

        keys = {"messages": messages, "max_tokens": 90, **extra}
        whole = server.client.chat.completions.create(**keys)
        thought, answer = (
            whole.choices[0].message.reasoning_content,
            whole.choices[0].message.content,
        )
        assert whole.usage.completion_tokens_details.reasoning_tokens == 64
        assert len(tokenizer.encode(thought)) <= 64 and "391" in answer
        chunks = server.client.chat.completions.create(stream=True, **keys)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer

        keys = {"input": messages, "max_output_tokens": 90, **extra}
        *_, last = server.client.responses.create(stream=True, **keys)
        for response in (server.client.responses.create(**keys), last.response):
            assert (response.output[0].content[0].text, response.output_text) == (thought, answer)

        keys = {"messages": messages, "model": "tiny", "max_tokens": 90}
        keys["thinking"] = {"type": "enabled", "budget_tokens": 64}
        keys["extra_body"] = {"temperature": 0}
        with server.claude.messages.stream(**keys) as stream:
            streamed = stream.get_final_message()
        for reply in (server.claude.messages.create(**keys), streamed):
            assert (reply.content[0].thinking, reply.content[1].text) == (thought, answer)

    def test_it_thinks_and_then_calls_whole_and_streamed(self, server):
        keys = {"messages": WEATHER, "tools": TOOLS, "max_tokens": 600, **GREEDY}
        whole = server.client.chat.completions.create(**keys).choices[0].message
        assert "Paris" in whole.reasoning_content and not whole.content
        assert json.loads(whole.tool_calls[0].function.arguments) == {"city": "Paris"}

        chunks = server.client.chat.completions.create(stream=True, **keys)
        deltas = [chunk.choices[0].delta for chunk in chunks]
        reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
        assert reasoning == whole.reasoning_content
        assert "".join(call.arguments for call in calls) == whole.tool_calls[0].function.arguments


@pytest.mark.parametrize(
    "model",
    [GRANITE_4, *(pytest.param(m, marks=pytest.mark.large_model) for m in (GRANITE_3, SMOLLM3))],
)
def test_in_python_a_call_follows_transformers_prompt(model):
    expected = tokenizer_of(model).pretrained.apply_chat_template(
        WEATHER, tools=TOOLS, add_generation_prompt=True, **NO_THOUGHT
    )
    params = SamplingParams(temperature=0, max_tokens=64)
    keys = {"tools": TOOLS, "chat_template_kwargs": NO_THOUGHT}
    with Engine(model, max_model_len=1024) as engine:
        (result,) = engine.chat(WEATHER, params, **keys)
        streamed = join_deltas(list(engine.stream(WEATHER, params, **keys)))
    assert result.prompt_token_ids == expected["input_ids"]
    (call,) = result.outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    assert streamed.tool_calls == (call,)


def test_granite_4_gives_50_valid_extractions_in_a_chat_job(run, tmp_path):
    names = ["Ana", "Bo", "Chidi", "Dara", "Emil", "Farah", "Goro", "Hana", "Ivo", "Jun"]
    cities = ["Lima", "Oslo", "Accra", "Hanoi", "Quito"]
    people = [
        Person(name=name, age=20 + index, city=city)
        for index, (name, city) in enumerate(itertools.product(names, cities))
    ]
    named = {"name": "person", "schema": Person.model_json_schema(), "strict": True}
    records = [
        {
            "messages": [say("user", f"Extract the person: {p.name}, {p.age}, is from {p.city}.")],
            "response_format": {"type": "json_schema", "json_schema": named},
            "max_tokens": 60,
        }
        for p in people
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    flags = ["--input", source, "--output", output, "--temperature", 0, "--max-model-len", 1024]
    assert run("generate", GRANITE_4, *flags)[0] == 0
    replies = [json.loads(line)["choices"][0] for line in output.read_text().splitlines()]
    found = [Person.model_validate_json(reply["message"]["content"]) for reply in replies]
    assert [person.age for person in found] == [person.age for person in people]
