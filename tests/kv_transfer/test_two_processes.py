"""A producer and a consumer that `microengine serve` runs, each in a process of its own."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
import torch

from helpers import wait_until
from serving import serving
from two_legs import ENGINE, ask, chat, completion, first_leg, metric, relay_to


@contextlib.contextmanager
def started(model, log, *flags):
    """Starts a server, and gives a function that waits until it serves."""
    command = [sys.executable, "-m", "microengine", "serve", model, "--port", "0", *flags]
    command += ["--max-model-len", "256", "--num-threads", "1", "--shutdown-timeout", "0"]

    def ready():
        wait_until(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
        url = log.read_text().partition("serving on")[2].splitlines()[0].split()[-1]
        http.base_url = url.removesuffix("/v1")
        return SimpleNamespace(http=http, process=process, url=str(http.base_url))

    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file) as process,
        httpx.Client(timeout=60) as http,
    ):
        try:
            yield ready
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "speculation"), [("llama", "ngram"), ("qwen3_next", "mtp"), ("deepseek_v3", "off")]
)
def test_one_servers_bits_before_and_after_the_producer_is_killed(
    tiny, family, tmp_path, name, speculation
):
    model = tiny(dtype=torch.bfloat16) if name == "llama" else family(name, torch.bfloat16)
    flags = ["--speculation", speculation, "--kv-role"]
    with (
        relay_to(None) as relay,
        started(model, tmp_path / "p", *flags, "kv_producer") as producer_ready,
        started(model, tmp_path / "c", *flags, "kv_consumer", "--kv-peers", relay.url) as ready,
        serving(model, ENGINE | {"speculation": "off", "enable_prefix_caching": False}) as alone,
    ):
        producer, consumer = producer_ready(), ready()
        relay.target = producer.url
        for body in [completion(1), completion(2, stream=True), chat(3), chat(4, stream=True)]:
            second = first_leg(producer.http, body)
            (offer,) = second["kv_transfer_params"]["remote_offers"]
            got = ask(consumer.http, second)
            assert got.bits == ask(alone.http, body).bits
            assert got.cached == offer["num_tokens"] >= 80
        for server in (producer, consumer):
            wait_until(lambda http=server.http: metric(http, "kv_cache_usage_perc") == 0)

        def kill_halfway(handler, content):
            handler.wfile.write(content[: len(content) // 2])
            producer.process.kill()
            producer.process.wait()

        relay.send = kill_halfway
        bodies = [completion(5), completion(6)]  # the second finds the producer dead
        for body, second in zip(bodies, [first_leg(producer.http, b) for b in bodies], strict=True):
            got = ask(consumer.http, second)
            assert (got.bits, got.cached) == (ask(alone.http, body).bits, 0)
        assert metric(consumer.http, "fallbacks_total") == 2
        wait_until(lambda: metric(consumer.http, "kv_cache_usage_perc") == 0)
