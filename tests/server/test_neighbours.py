"""One request never harms another. These count calls, steps and bytes, and never seconds."""

import json
import resource
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import is_idle, make_requests, wait_until
from microengine.server import running
from microengine.server.protocols import completions, openai_reply
from microengine.structured_output import compiler as grammar
from microengine.structured_output import matching
from microengine.threads.cancellation import raise_if_cancelled
from serving import HI, serving

ASK = {"prompt": "abc", "max_tokens": 4, "ignore_eos": True, "seed": 1}
WIDE = {"max_model_len": 2048, "max_num_batched_tokens": 512}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), WIDE, max_request_bytes=384 << 20) as server:
        yield server


def complete(server, **fields):
    return server.http.post("/v1/completions", json=ASK | fields, timeout=60)


def send(server, body, path="/v1/completions"):
    """Returns a connection that has sent a request."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(server.address, timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def count_calls(monkeypatch, owner, name):
    """Returns a list that gets the calling thread at each call."""
    threads = []
    original = getattr(owner, name)

    def counted(*arguments, **options):
        threads.append(threading.current_thread())
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return threads


def test_a_grammar_is_compiled_once_for_all_prompts(server, monkeypatch):
    compiled = count_calls(monkeypatch, grammar.GrammarCompiler, "compile")
    body = {"prompt": ["a"] * 1024, "ignore_eos": False, "max_tokens": 2}
    choices = complete(server, **body, guided_regex="b{9}").json()["choices"]
    assert [choice["text"] for choice in choices] == ["bb"] * 1024 and len(compiled) == 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1] * 2000, "prompt_logprobs": 100, "n": 128}, "prompt_logprobs"),
        ({"prompt": [1] * 500, "echo": True, "logprobs": 100, "n": 64}, "prompt_logprobs"),
        ({"max_tokens": 2000, "logprobs": 100, "n": 128}, "logprobs"),
        ({"messages": HI * 40_000}, "messages"),
        ({"cache_salt": "a" * 20_000}, "cache_salt"),
        ({"allowed_token_ids": [1] * 600_000}, "allowed_token_ids"),
        ({"metadata": [[]] * 300_000}, None),
        (dict.fromkeys(map(str, range(5000)), 1), None),
    ],
)
def test_a_call_past_a_limit_is_refused_before_any_request_is_made(
    server, monkeypatch, fields, param
):
    made = count_calls(monkeypatch, server.internals.inputs, "requests")
    response = complete(server, **fields)
    assert (response.status_code, response.json()["error"]["param"], made) == (400, param, [])


def test_too_many_parts_are_not_rendered(server, monkeypatch):
    rendered = count_calls(monkeypatch, server.internals.chats.encoder, "render")
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}] * 35_000}] * 2
    error = server.http.post("/v1/chat/completions", json={"messages": messages}).json()["error"]
    assert "parts" in error["message"] and rendered == []


def test_more_messages_than_the_context_holds_are_not_rendered(server, monkeypatch):
    rendered = count_calls(monkeypatch, server.internals.chats.encoder, "render")
    error = server.http.post("/v1/chat/completions", json={"messages": HI * 8000}).json()["error"]
    assert "max_model_len=2048" in error["message"] and rendered == []


def test_brackets_in_text_are_no_containers(server):
    assert complete(server, user='"[{\\' * 300_000).status_code == 200


def test_too_many_ids_are_not_decoded(server, monkeypatch):
    decoded = count_calls(monkeypatch, server.internals.inputs.tokenizer, "decode")
    response = server.http.post("/detokenize", json={"tokens": [1] * (2**20 + 1)})
    assert (response.status_code, response.json()["error"]["param"], decoded) == (400, "tokens", [])


def test_replies_that_may_be_short_are_counted_as_they_grow(tiny):
    with serving(tiny(), WIDE, max_request_bytes=500_000) as server:
        body = {"max_tokens": 2000, "logprobs": 5, "ignore_eos": False, "allowed_token_ids": [97]}
        assert complete(server, **body, stop_token_ids=[97]).status_code == 200
        assert "max_request_bytes" in complete(server, **body).json()["error"]["message"]
        wait_until(lambda: is_idle(server.core))
        assert '"finish_reason":"length"' in complete(server, **body, stream=True).text


def test_costly_calls_are_held_only_a_few_at_a_time(tiny):
    with serving(tiny(), WIDE, max_request_bytes=1_000_000) as server:
        gate = threading.Event()
        forward = server.core.runner.forward
        server.core.runner.forward = lambda batch: gate.wait(60) and forward(batch)
        costly = {"prompt": [1] * 36, "prompt_logprobs": 100}
        with ThreadPoolExecutor(6) as pool:
            calls = [pool.submit(complete, server, **costly) for _ in range(5)]
            wait_until(lambda: any(call.done() for call in calls))
            calls.append(pool.submit(complete, server))
            gate.set()
        assert sorted(call.result().status_code for call in calls[:5]) == [200] * 4 + [429]
        assert calls[5].result().status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "owner", "name"),
    [
        ({"prompt_logprobs": 20}, openai_reply, "_candidates_by_id"),
        ({"logprobs": 20, "echo": True}, completions._ChoiceWriter, "_add_token"),
    ],
)
def test_a_prompts_logprobs_are_written_once_and_off_the_loop(
    server, monkeypatch, fields, owner, name, stream
):
    threads = count_calls(monkeypatch, owner, name)
    response = complete(server, prompt=[1] * 500, n=16, max_tokens=0, stream=stream, **fields)
    assert response.status_code == 200 and response.text.count('"finish_reason":"length"') == 16
    assert len(threads) in (499, 500) and server.loop_thread not in threads


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": dict.fromkeys(range(256), 1.0)},
        {"allowed_token_ids": list(range(256))},
        {"bad_words": [f"word{index}" for index in range(200)]},
    ],
)
def test_choices_share_their_biases_and_masks(server, fields):
    inputs = server.internals.inputs

    def bytes_of(**fields):
        params = inputs.default_params.replace(n=1024, **fields)
        tracemalloc.start()
        requests = make_requests(server, [1], params)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size / len(requests)

    assert bytes_of(**fields) < bytes_of() + 256


def test_choices_that_share_biases_and_end_apart_are_as_they_are_alone(server):
    body = {"logit_bias": {"97": 4, "98": 3}, "stop": "b", "max_tokens": 40, "logprobs": 0}
    for penalty in (1, 1.3):
        choices = complete(server, **body, n=12, repetition_penalty=penalty).json()["choices"]
        (alone,) = complete(server, **body, repetition_penalty=penalty).json()["choices"]
        assert choices[0] == alone and len({choice["text"] for choice in choices}) > 3


def test_a_row_whose_mask_is_late_sits_out_and_its_answer_does_not_change(server, monkeypatch):
    held = {"ignore_eos": False, "guided_regex": "[a-z]{12}", "max_tokens": 20, "logprobs": 1}
    expected = complete(server, **held).json()["choices"]

    gate = threading.Event()
    threads = []
    masks = matching.MatcherState.masks

    def late(*arguments):
        threads.append(threading.current_thread())
        assert gate.wait(60)
        return masks(*arguments)

    monkeypatch.setattr(matching.MatcherState, "masks", late)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(complete, server, **held)
        wait_until(lambda: threads)
        assert complete(server).json()["usage"]["completion_tokens"] == 4
        assert not waiting.done()
        gate.set()
    assert waiting.result().json()["choices"] == expected


def test_a_call_with_many_choices_leaves_room_for_others(tiny):
    with serving(tiny(), WIDE | {"max_num_seqs": 128}) as server:
        body = ASK | {"prompt": ["a"] * 1024, "max_tokens": 2000}
        with send(server, body):
            wait_until(lambda: len(server.core.scheduler.running) > 100)
            crowd = list(server.core.scheduler.running)
            assert complete(server).status_code == 200
            assert not any(request.finished for request in crowd)
        wait_until(lambda: is_idle(server.core) and not server.core.scheduler.unfinished)


def test_a_large_call_is_throttled_when_it_would_slow_another_clients_steps(tiny):
    with serving(tiny(), WIDE | {"max_step_ms": 100, "speculation": "off"}) as server:
        cost = server.core.scheduler.cost
        cost.seconds = lambda shape: shape.tokens * 0.0029
        cost.observe = lambda shape, seconds: shapes.append(shape.tokens)
        shapes = []
        with send(server, ASK | {"n": 100, "max_tokens": 2000}):
            wait_until(lambda: 100 in shapes)
            assert complete(server, max_tokens=20).status_code == 200
            assert shapes.count(31) >= 19


def test_work_on_media_holds_up_no_text_and_stops_when_its_client_leaves(server, monkeypatch):
    chats = server.internals.chats
    tokenize_chat = chats.tokenize
    events = []

    def endless_for_media(messages, *rest):
        if messages != IMAGE:
            return tokenize_chat(messages, *rest)
        events.append("began")
        try:
            wait_until(raise_if_cancelled)
        finally:
            events.append("ended")

    monkeypatch.setattr(chats, "tokenize", endless_for_media)
    connections = [send(server, {"messages": IMAGE}, "/v1/chat/completions") for _ in range(6)]
    wait_until(lambda: events)
    for padding in ("", "a" * 50_000):
        body = {"messages": HI, "max_tokens": 2, "metadata": {"page_url": padding}}
        assert server.http.post("/v1/chat/completions", json=body).status_code == 200
    assert events == ["began"]

    for connection in connections:
        connection.close()
    wait_until(lambda: "ended" in events and len(server.uvicorn.server_state.tasks) == 0)


def test_health_fails_while_a_step_is_stuck(tiny):
    with serving(tiny(), stall_timeout=0.05) as server, ThreadPoolExecutor() as pool:
        gate = threading.Event()
        forward = server.core.runner.forward
        server.core.runner.forward = lambda batch: gate.wait(60) and forward(batch)
        assert server.http.get("/health").status_code == 200
        stuck = pool.submit(complete, server)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        gate.set()
        assert stuck.result().status_code == 200
        wait_until(lambda: server.http.get("/health").status_code == 200)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHo"])
def test_a_connection_that_sends_no_request_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr(running, "IDLE_SECONDS", 0.05)
    with socket.create_connection(server.address, timeout=60) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_idle_connections_go_sooner_when_file_descriptors_run_out(server, monkeypatch):
    monkeypatch.setattr(running, "IDLE_SECONDS", 3600)
    monkeypatch.setattr(running, "CROWDED_SECONDS", 0.05)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10, 10))
    connections = [socket.create_connection(server.address, timeout=60) for _ in range(12)]
    wait_until(lambda: len(server.uvicorn.server_state.connections) > 0)
    wait_until(lambda: len(server.uvicorn.server_state.connections) <= 8)
    for connection in connections:
        connection.close()


def test_when_shutdown_runs_out_each_stream_is_told(tiny, caplog):
    with serving(tiny(), WIDE, shutdown_timeout=0) as server, ThreadPoolExecutor() as pool:
        forward = server.core.runner.forward

        def until_stopped(batch):
            if len(server.core.scheduler.running) == 3:
                server.uvicorn.should_exit = True
                wait_until(lambda: server.core.stop_reason)
            return forward(batch)

        server.core.runner.forward = until_stopped
        calls = [
            pool.submit(complete, server, max_tokens=2000, stream=stream)
            for stream in (True, True, False)
        ]
        *streams, whole = [call.result() for call in calls]
    for stream in streams:
        *_, error, end = stream.text.split("data: ")
        assert (json.loads(error)["error"]["message"], end) == (running.SHUTTING_DOWN, "[DONE]\n\n")
    assert whole.status_code == 503 and not caplog.get_records("call")
