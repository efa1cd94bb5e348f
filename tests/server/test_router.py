"""vLLM's own router, in front of two servers."""

import contextlib
import socket
import subprocess
import sys

import httpx
import pytest

from helpers import wait_until
from serving import GREEDY, serving

pytestmark = pytest.mark.slow
pytest.importorskip("vllm_router")

TEXT = "The router sends this to one of two servers. " * 2
CALLS = {
    "completions": {"prompt": TEXT, "max_tokens": 8, "logprobs": 1},
    "chat/completions": {
        "messages": [{"role": "user", "content": TEXT}],
        "max_tokens": 8,
        "logprobs": True,
    },
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def url_of(server):
    return str(server.http.base_url).rstrip("/")


@contextlib.contextmanager
def routing(*flags):
    port = free_port()
    places = ["--host", "127.0.0.1", "--port", port]
    places += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command = [sys.executable, "-m", "vllm_router.launch_router", *places, *flags]
    with (
        subprocess.Popen([*command, "--worker-startup-check-interval", "1"]) as router,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready)
            yield client
        finally:
            router.kill()


def choices(client, route):
    response = client.post(f"/v1/{route}", json=CALLS[route] | GREEDY)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


@pytest.fixture
def expected(tiny):
    with serving(tiny()) as alone:
        return {route: choices(alone.http, route) for route in CALLS}


def test_it_balances_two_servers(tiny, expected):
    with serving(tiny()) as first, serving(tiny()) as second:
        flags = ["--policy", "round_robin", "--worker-urls", url_of(first), url_of(second)]
        with routing(*flags) as client:
            for route in CALLS:
                assert choices(client, route) == choices(client, route) == expected[route]
                body = CALLS[route] | GREEDY | {"stream": True}
                assert client.post(f"/v1/{route}", json=body).text.endswith("[DONE]\n\n")
            response = client.post("/v1/responses", json={"input": "a", "max_output_tokens": 2})
            assert response.status_code == 200, response.text
        assert first.core.scheduler.num_prompt_tokens and second.core.scheduler.num_prompt_tokens


def test_it_runs_prefill_and_decode_apart(tiny, expected):
    with (
        serving(tiny(), kv_role="kv_producer") as producer,
        serving(tiny(), kv_role="kv_consumer", kv_peers=(url_of(producer),)) as consumer,
    ):
        roles = ["--prefill", url_of(producer), "--decode", url_of(consumer)]
        with routing("--vllm-pd-disaggregation", *roles) as client:
            for route in CALLS:
                assert choices(client, route) == expected[route]
            response = client.post("/v1/responses", json={"input": TEXT, "max_output_tokens": 2})
            assert response.status_code == 200, response.text
        metrics = consumer.http.get("/metrics").text
    assert 'microengine:kv_transfers_total{model_name="tiny"} 2' in metrics
