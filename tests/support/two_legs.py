"""A router in vLLM's manner, and a relay that spoils what a producer sends."""

import contextlib
import http.server
import json
import random
import string
import threading
from types import SimpleNamespace

import httpx

from helpers import is_idle, wait_until
from serving import serving

ENGINE = {"max_model_len": 256, "num_kv_blocks": 128}

# What vLLM's own proxy sends on the first leg.
FIRST_LEG = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


def text(seed, length=100):
    """The tiny tokenizers make a token of each letter."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def completion(seed, length=100, **fields):
    sampling = {"seed": seed, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}
    return {"prompt": text(seed, length), "return_token_ids": True} | sampling | fields


def chat(seed, **fields):
    sampling = {"seed": seed, "max_tokens": 12, "ignore_eos": True}
    logprobs = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    return {"messages": [{"role": "user", "content": text(seed)}]} | sampling | logprobs | fields


def route_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def first_leg(producer, body):
    """Returns the body of the second leg."""
    changes = {"max_tokens": 1, "stream": False, "kv_transfer_params": FIRST_LEG}
    response = producer.post(route_of(body), json=body | changes)
    assert response.status_code == 200, response.text
    return body | {"kv_transfer_params": response.json()["kv_transfer_params"]}


def ask(server, body):
    """Returns each choice's tokens with their logprobs, and how many tokens were cached."""
    if body.get("stream"):
        body = body | {"stream_options": {"include_usage": True}}
    response = server.post(route_of(body), json=body, timeout=60)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        *events, _, _ = response.text.split("\n\n")
        parts = [json.loads(event.removeprefix("data: ")) for event in events]
    else:
        parts = [response.json()]

    bits = {}
    for choice in (choice for part in parts for choice in part["choices"]):
        if logprobs := choice.get("logprobs"):
            entries = logprobs.get("content") or zip(
                logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
            )
            bits.setdefault(choice["index"], []).extend(
                zip(choice["token_ids"], entries, strict=True)
            )
    assert bits
    cached = parts[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    return SimpleNamespace(bits=bits, cached=cached)


def metric(server, name):
    """Returns the sum of the samples whose lines hold `name`."""
    lines = server.get("/metrics").text.splitlines()
    values = [float(line.split()[-1]) for line in lines if name in line and line[0] != "#"]
    assert values, name
    return sum(values)


def url_of(server):
    return str(server.http.base_url)


def assert_all_free(*servers):
    """That covers the pools of windows and of recurrent states."""
    for server in servers:
        wait_until(lambda core=server.core: is_idle(core))
        pool = server.core.scheduler.pool
        for store in (getattr(pool, name, None) for name in ("window_blocks", "snapshots")):
            wait_until(lambda store=store: store is None or store.num_free == store.size)


@contextlib.contextmanager
def pair(model, engine=None, **options):
    """Runs a producer, and a consumer that reaches it through a relay."""
    engine = ENGINE | (engine or {})
    with (
        serving(model, engine, kv_role="kv_producer", **options) as producer,
        relay_to(url_of(producer)) as relay,
        serving(model, engine, kv_role="kv_consumer", kv_peers=[relay.url], **options) as consumer,
    ):
        yield SimpleNamespace(producer=producer, relay=relay, consumer=consumer)


@contextlib.contextmanager
def relay_to(target):
    """Passes calls on. Its `send(handler, content)` writes the body of each answer to a read."""
    relay = SimpleNamespace(target=target, paths=[], reads=[], send=send_whole)

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            relay.paths.append(self.path)
            is_read = self.path.endswith("/read")
            if is_read:
                relay.reads.append(json.loads(body))
            with contextlib.suppress(OSError, httpx.TransportError):
                url = relay.target.rstrip("/") + self.path
                answer = upstream.request(
                    self.command, url, content=body, headers=self.headers.items()
                )
                self.send_response(answer.status_code)
                self.send_header("Content-Length", len(answer.content))
                self.end_headers()
                (relay.send if is_read else send_whole)(self, answer.content)

        do_GET = do_POST = answer

        def log_message(self, *arguments):
            pass

    with (
        httpx.Client(limits=httpx.Limits(max_keepalive_connections=0)) as upstream,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        relay.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        server.shutdown()


def send_whole(handler, content):
    handler.wfile.write(content)
