"""The server on a loopback socket, through the official client and raw HTTP."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from helpers import count_steps, is_idle, reply, wait_until
from microengine import Engine, SamplingParams
from serving import GREEDY, HI, serving

# The client has deprecated its completions call, which lm-eval and others still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny()) as server:
        yield server


@pytest.fixture(scope="module")
def local(tiny):
    return Engine(tiny(), max_model_len=128)


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.http.get("/health").status_code == 200


def test_completions_equal_the_engines(server, local):
    response = server.client.completions.create(
        prompt=["abc", "de"], logprobs=2, extra_body={"ignore_eos": True}, **GREEDY
    )
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 32, 37)

    params = SamplingParams(temperature=0, max_tokens=16, logprobs=2, ignore_eos=True)
    for index, (choice, prompt) in enumerate(zip(response.choices, ["abc", "de"], strict=True)):
        expected = reply(local, prompt, params)
        assert (choice.index, choice.text, choice.finish_reason) == (index, expected.text, "length")
        logprobs = choice.logprobs
        assert logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
        pairs = zip(logprobs.top_logprobs, logprobs.tokens, strict=True)
        assert [top[token] for top, token in pairs] == logprobs.token_logprobs
        assert {len(top) for top in logprobs.top_logprobs} == {2}
        assert logprobs.text_offset == sorted(logprobs.text_offset) and logprobs.text_offset[0] == 0


def test_a_streamed_completion_equals_the_whole_one(server):
    call = {
        "model": "tiny",
        "prompt": [[1, 2], [3]],
        "seed": 4,
        "top_p": 0.9,
        "logprobs": 0,
        "extra_body": {"top_k": 9},
    }
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **call)]
    for whole in server.client.completions.create(**call).choices:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert "".join(chunk.text for chunk in own) == whole.text
        offsets = [offset for chunk in own for offset in chunk.logprobs.text_offset]
        assert offsets == whole.logprobs.text_offset
        reasons = [chunk.finish_reason for chunk in own]
        assert reasons == [None] * (len(own) - 1) + [whole.finish_reason]


def test_chat_whole_and_streamed(server, local):
    expected = local.chat(HI, SamplingParams(temperature=0, max_tokens=None))[0].outputs[0]
    (choice,) = server.client.chat.completions.create(messages=HI, **GREEDY).choices
    assert choice.message.role == "assistant"
    assert choice.message.content == expected.text
    assert choice.logprobs is None

    *chunks, last = server.client.chat.completions.create(
        messages=HI, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    roles = [chunk.choices[0].delta.role for chunk in chunks]
    assert roles == ["assistant"] + [None] * (len(chunks) - 1)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_chat_logprobs_carry_each_tokens_bytes(server):
    call = {"messages": HI, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 3}
    (choice,) = server.client.chat.completions.create(**call, **GREEDY).choices
    entries = choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 9
    data = bytes(byte for entry in entries for byte in entry.bytes)
    assert data.decode(errors="replace") == choice.message.content


def test_the_raw_event_stream(server):
    response = server.http.post(
        "/v1/completions", json={"prompt": "abc", "stream": True, "max_tokens": 3, "seed": 0}
    )
    *events, done, end = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, end) == ("data: [DONE]", "")
    assert events
    assert all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


def test_nulls_and_harmless_extras_pass(server):
    extras = {
        "user": "u",
        "metadata": {},
        "store": False,
        "n": 1,
        "echo": False,
        "logit_bias": {},
        "stop": None,
    }
    nulls = dict.fromkeys(["max_tokens", "top_p", "seed", "stream", "tools", "logprobs"])
    body = {"prompt": "a", **GREEDY}
    plain = server.http.post("/v1/completions", json=body)
    padded = server.http.post("/v1/completions", json=body | extras | nulls)
    assert plain.json()["choices"] == padded.json()["choices"]


@pytest.mark.parametrize(
    ("route", "body", "status", "param", "code"),
    [
        ("completions", "{", 400, None, None),
        ("completions", "[]", 400, None, None),
        ("completions", '{"prompt": "a", "temperature": NaN}', 400, None, None),
        ("completions", '{"prompt": "\\ud800"}', 400, None, None),
        ("completions", b'{"prompt": "\xff"}', 400, None, None),
        pytest.param("completions", '{"prompt": ' + "[" * 100000, 400, None, None, id="deep"),
        ("completions", {}, 400, "prompt", None),
        ("completions", {"prompt": ""}, 400, "prompt", None),
        ("completions", {"prompt": []}, 400, "prompt", None),
        ("completions", {"prompt": [1, 999]}, 400, "prompt", None),
        ("completions", {"prompt": "a", "temprature": 1}, 400, "temprature", None),
        ("completions", {"prompt": "a", "top_p": 2}, 400, "top_p", None),
        ("completions", {"prompt": "a", "self": 2}, 400, "self", None),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "best_of", None),
        ("completions", {"prompt": "a", "n": 129}, 400, "n", None),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, 400, "n", None),
        ("completions", {"prompt": ["a"] * 1025}, 400, "prompt", None),
        ("completions", {"prompt": "a", "stop": ["x"] * 65}, 400, "stop", None),
        ("completions", {"prompt": "a", "stop": "x" * 20000}, 400, "stop", None),
        (
            "completions",
            {"prompt": "a", "guided_regex": "x" * 600000},
            400,
            "guided_regex",
            None,
        ),
        (
            "completions",
            {"prompt": "a", "metadata": json.loads("[" * 65 + "]" * 65)},
            400,
            None,
            None,
        ),
        ("completions", {"prompt": "a" * 2**21}, 400, "prompt", "context_length_exceeded"),
        ("completions", {"prompt": "a", "guided_regex": "ab", "bad_words": ["b"]}, 400, None, None),
        (
            "completions",
            {"prompt": "a", "logits_processors": ["os.system"]},
            400,
            "logits_processors",
            None,
        ),
        ("chat/completions", {"messages": HI, "tool_choice": "required"}, 400, "tool_choice", None),
        (
            "chat/completions",
            {"messages": HI, "response_format": {"type": "json_schema"}},
            400,
            "response_format",
            None,
        ),
        (
            "chat/completions",
            {"messages": HI, "chat_template_kwargs": {"chat_template": "x"}},
            400,
            "chat_template_kwargs",
            None,
        ),
        ("completions", {"prompt": "a", "n": 0, "stream": True}, 400, "n", None),
        ("completions", {"prompt": "a", "stream_options": {}}, 400, "stream_options", None),
        ("completions", {"prompt": "a", "model": "other"}, 404, "model", "model_not_found"),
        (
            "completions",
            {"prompt": [1] * 128, "stream": True},
            400,
            "prompt",
            "context_length_exceeded",
        ),
        (
            "completions",
            {"prompt": [1] * 127, "max_tokens": 2},
            400,
            "max_tokens",
            "context_length_exceeded",
        ),
        ("chat/completions", {"messages": []}, 400, "messages", None),
        ("chat/completions", {"messages": [{"role": "x"}]}, 400, "messages[0]", None),
        ("chat/completions", {"messages": HI, "top_logprobs": 2}, 400, "top_logprobs", None),
        ("chat/completions", {"messages": HI, "tools": [{}]}, 400, "tools", None),
        ("embeddings", {}, 404, None, None),
    ],
)
def test_errors_come_in_the_envelope(server, route, body, status, param, code):
    content = json.dumps(body) if isinstance(body, dict) else body
    response = server.http.post(f"/v1/{route}", content=content)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (status, param, code)
    assert error["type"] == "invalid_request_error"
    assert error["message"]


def test_the_last_position_of_the_context_can_be_used(server):
    response = server.client.completions.create(prompt=[1] * 127, max_tokens=1, **GREEDY)
    assert response.usage.total_tokens == 128


def test_concurrent_clients_get_their_own_replies(server, local):
    def ask(seed):
        response = server.client.completions.create(model="tiny", prompt="abc", seed=seed)
        return response.choices[0].text

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(ask, range(24)))
    params = [SamplingParams(seed=seed, max_tokens=16) for seed in range(24)]
    assert texts == [reply(local, "abc", each).text for each in params]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_length", [2, 100])
def test_a_client_that_leaves_is_gone_after_the_step(server, monkeypatch, stream, prompt_length):
    core = server.core
    gate = threading.Event()
    forward = core.runner.forward
    monkeypatch.setattr(core.runner, "forward", lambda batch: gate.wait(60) and forward(batch))
    wait_until(lambda: is_idle(core))
    steps = count_steps(core)
    call = {"prompt": [1] * prompt_length, "n": 3, "stream": stream, "ignore_eos": True}
    body = json.dumps(call).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(server.address) as connection:
        connection.sendall(head + body)
        wait_until(lambda: not is_idle(core))
    wait_until(lambda: core.inbox)
    gate.set()
    wait_until(lambda: is_idle(core))
    assert count_steps(core) == steps + 1 and not core.scheduler.unfinished


def test_a_failed_step_is_an_error_and_the_server_goes_on(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.core.runner, "forward", lambda batch: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.client.completions.create(prompt="abc", **GREEDY)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(server.client.completions.create(prompt="abc", stream=True, **GREEDY))
    (choice,) = server.client.completions.create(prompt="abc", **GREEDY).choices
    assert choice.finish_reason == "length"


def test_a_dead_engine_fails_requests_and_health(tiny):
    with serving(tiny()) as server:
        server.core.scheduler.commit = lambda *args: 1 / 0
        statuses = [
            server.http.post("/v1/completions", json={"prompt": "a"}).status_code for _ in range(2)
        ]
        assert [*statuses, server.http.get("/health").status_code] == [500, 503, 503]
