"""Keys, limits, metrics and bad clients."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from helpers import is_idle, wait_until
from microengine import SamplingParams
from microengine.server import transport
from microengine.server.protocols.chat import ChatBody
from microengine.server.protocols.completions import CompletionBody
from serving import HI, serving

ASK = {"prompt": "abc", "max_tokens": 4, "ignore_eos": True}


def post_raw(address, body, length=None):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(60)
    connection.connect(address)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (length or len(body)) + body)
    return connection


def test_the_key_and_cors(tiny):
    with serving(tiny(), api_key="sésame", allowed_origins=["http://app.example"]) as server:
        for header, status in (
            (None, 401),
            ("Bearer", 401),
            ("Bearer sésam", 401),
            ("bearer sésame", 200),
        ):
            headers = {"Authorization": header.encode()} if header else {}
            for path in ("/v1/models", "/metrics"):
                assert server.http.get(path, headers=headers).status_code == status
        assert server.http.post("/tokenize", json={}).json()["error"]["code"] == "invalid_api_key"
        assert server.http.get("/health").status_code == 200
        for origin, allowed in (
            ("http://app.example", "http://app.example"),
            ("http://other.example", None),
        ):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            preflight = server.http.options("/tokenize", headers=asking)
            assert preflight.headers.get("access-control-allow-origin") == allowed


def test_metrics(tiny):
    with serving(tiny(), served_model_name="m") as server:
        for _ in range(2):
            response = server.http.post("/v1/completions", json=ASK | {"prompt": [1] * 20})
            assert response.json()["model"] == "m"
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        values = {}
        for sample in (sample for family in families for sample in family.samples):
            assert sample.labels["model_name"] == "m"
            values[sample.name] = values.get(sample.name, 0) + sample.value
        steps = sum(server.core.stats()["steps"].values())
    expected = {
        "prompt_tokens_total": 40,
        "prefix_cache_hits_total": 16,
        "generation_tokens_total": 8,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "inter_token_latency_seconds_count": 6,
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
        "num_preemptions_total": 0,
    }
    assert {name: values[f"vllm:{name}"] for name in expected} == expected
    assert values["microengine:steps_total"] == steps


def test_a_full_queue_is_a_429_until_it_drains(tiny):
    with serving(tiny(), max_queued_requests=3) as server, ThreadPoolExecutor() as pool:
        gate = threading.Event()
        forward = server.core.runner.forward
        server.core.runner.forward = lambda batch: gate.wait(60) and forward(batch)
        held = pool.submit(server.http.post, "/v1/completions", json=ASK | {"n": 3})
        wait_until(lambda: not is_idle(server.core))
        refused = server.http.post("/v1/completions", json=ASK)
        gate.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert held.result().status_code == 200
        assert server.http.post("/v1/completions", json=ASK | {"n": 5}).status_code == 200


def test_bodies_that_are_too_large_or_never_arrive(tiny, monkeypatch):
    monkeypatch.setattr(transport, "CLIENT_TIMEOUT_SECONDS", 0.2)
    with serving(tiny(), max_body_bytes=100) as server:
        assert server.http.post("/v1/completions", content=iter([b" " * 60] * 2)).status_code == 413
        for length, status in ((101, b"413"), (50, b"408")):
            with post_raw(server.address, b"{", length) as connection:
                assert connection.recv(100).split()[1] == status


def test_a_client_that_never_reads_is_dropped_and_stalls_no_one(tiny, monkeypatch):
    monkeypatch.setattr(transport, "CLIENT_TIMEOUT_SECONDS", 0.3)
    with serving(tiny(), {"max_model_len": 2048}) as server:
        body = ASK | {"stream": True, "max_tokens": 2000, "n": 12, "logprobs": 100}
        with post_raw(server.address, json.dumps(body).encode()):
            wait_until(lambda: len(server.core.scheduler.running) == 12)
            requests = list(server.core.scheduler.running)
            assert server.http.post("/v1/completions", json=ASK).status_code == 200
            wait_until(lambda: is_idle(server.core))
        assert max(len(request.sampling.output) for request in requests) < 2000


def test_large_prompts_being_tokenised_hold_up_no_small_one(tiny, monkeypatch):
    with serving(tiny()) as server, ThreadPoolExecutor(12) as pool:
        gate = threading.Event()
        entered = threading.Event()
        tokenizer = server.internals.inputs.tokenizer
        encode = tokenizer.encode

        def slow_when_large(text, **options):
            if len(text) > 99:
                entered.set()
                assert gate.wait(60)
            return encode(text, **options)

        monkeypatch.setattr(tokenizer, "encode", slow_when_large)
        large = [
            pool.submit(server.http.post, "/v1/completions", json={"prompt": "a" * 50_000})
            for _ in range(12)
        ]
        assert entered.wait(60) and server.http.post("/v1/completions", json=ASK).status_code == 200
        gate.set()
        assert {each.result().status_code for each in large} == {400}


NUMBERS = [0, 1, 2, -1, 7, 258, 10**30, 0.5, -1e308, 1e-320]
ATOMS = [None, True, False, *NUMBERS, "", "a", "(", "auto", "required", "\0🙂"]
MESSAGE_KEYS = ["type", "function", "name", "arguments", "role", "content", "text"]
KEYS = [*MESSAGE_KEYS, "json", "regex", "choice", "grammar", "5"]
SHAPED = [
    [
        {
            "type": "function",
            "function": {"name": 'f"', "parameters": {"type": "string"}, "strict": True},
        }
    ],
    {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}},
    {"type": "json_object"},
    {"include_usage": True, "continuous_usage_stats": True},
    [*HI, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}],
]


def random_value(rng, depth=0):
    kind = rng.choice(["atom"] * 4 + ["list", "dict", "shaped"]) if depth < 3 else "atom"
    if kind == "list":
        return [random_value(rng, depth + 1) for _ in range(rng.randint(0, 2))]
    if kind == "dict":
        return {rng.choice(KEYS): random_value(rng, depth + 1) for _ in range(rng.randint(0, 2))}
    return rng.choice(SHAPED if kind == "shaped" else ATOMS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "kind", "base"),
    [
        ("completions", CompletionBody, {"prompt": "ab"}),
        ("chat/completions", ChatBody, {"messages": HI}),
    ],
)
def test_any_body_gets_a_200_or_a_4xx_in_the_envelope(tiny, route, kind, base):
    rng = random.Random(0)
    statuses = []
    accepted = [("seed", 0)]
    names = [
        *kind.__struct_fields__,
        *SamplingParams.__struct_fields__,
        "guided_json",
        "guided_grammar",
        "best_of",
    ]
    with serving(tiny(), {"max_model_len": 400, "max_num_batched_tokens": 512}) as server:
        for _ in range(1200):
            body = base | {"max_tokens": 3, "stream": rng.random() < 0.3}
            field = rng.choice(names), random_value(rng)
            # Fields that passed before are mixed in, so that valid options meet.
            body |= dict([*rng.choices(accepted, k=rng.randint(0, 4)), field])
            response = server.http.post(f"/v1/{route}", json=body)
            statuses.append(response.status_code)
            if response.status_code == 200:
                assert '"server_error"' not in response.text, body
                accepted.append(field)
            else:
                assert 400 <= response.status_code < 500, body
                assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        assert statuses.count(200) > 100 and is_idle(server.core)
