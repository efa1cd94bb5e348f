"""Measures the `batch` workload over HTTP, or soaks a server with unruly clients."""

import argparse
import contextlib
import functools
import http.client
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
import psutil

from bench.support.random_model import TOY, save_model
from microengine import Engine, SamplingParams
from microengine.bench.client import Client
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS, Workload

TIMED_PAIRS = 11

SOAK_REQUESTS = 10_000
SOAK_CLIENTS = 256
DISTINCT_JOBS = 500
REQUESTS_PER_READING = 2000  # of the server's memory
MAX_MEMORY_GROWTH = 1.02
ROLE_WEIGHTS = {"stays": 7, "leaves": 2, "malformed": 1}
SOUND_OUTCOMES = {"stays: equal", "left", "malformed: 400"}
SHOWN_METRICS = (
    "vllm:kv_cache_usage",
    "vllm:num_requests",
    "vllm:num_preemptions",
    "microengine:kv_transfer",
)


class Server(NamedTuple):
    url: str
    process: psutil.Process


class Job(NamedTuple):
    """A seeded request, whose reply is therefore always the same."""

    prompt: list[int]
    sampling: dict[str, Any]


@contextlib.contextmanager
def running_server(*flags: str) -> Iterator[Server]:
    """Runs `microengine serve` on a free port."""
    command = [sys.executable, "-m", "microengine", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        announcement = next(line for line in process.stderr if line.startswith("serving on"))
        reader = threading.Thread(target=show_unusual_lines, args=[process.stderr])
        reader.start()
        try:
            yield Server(url=announcement.split()[-1], process=psutil.Process(process.pid))
        finally:
            process.terminate()
            reader.join()


def show_unusual_lines(log: Iterable[str]) -> None:
    sys.stderr.writelines(line for line in log if not line.startswith(("POST ", "GET ")))


def speed_over_http(
    client: Client, pool: ThreadPoolExecutor, workload: Workload, prompts: list[list[int]]
) -> float:
    """Streams all the workload's requests at once, and returns the tokens/s."""
    bodies = [
        {"prompt": prompt, "max_tokens": length, "ignore_eos": True, **workload.sampling}
        for prompt, length in zip(prompts, workload.output_lengths, strict=True)
    ]

    started = time.perf_counter()
    futures = [pool.submit(client.stream, "/completions", body, started) for body in bodies]
    tokens = sum(future.result().tokens for future in futures)
    assert tokens == workload.tokens
    return tokens / (time.perf_counter() - started)


def throughput() -> None:
    """Compares the server's speed with that of `Engine.generate`, in turns."""
    workload = WORKLOADS["batch"]
    engine = Engine(speculation="off")

    ratios = []
    with (
        running_server("--speculation", "off") as server,
        ThreadPoolExecutor(len(workload.lengths)) as pool,
    ):
        client = Client(server.url)
        for repeat in range(1 + TIMED_PAIRS):
            prompts = workload.prompts(engine.vocab_size, repeat)
            served = speed_over_http(client, pool, workload, prompts)
            ratios.append(served / tokens_per_second(engine, workload, repeat))

    low, median, high = statistics.quantiles(ratios[1:])  # the first pair warmed up
    print(
        f"streamed over HTTP: {median:.0%} of Engine.generate "
        f"(quartiles {low:.0%} to {high:.0%}, {TIMED_PAIRS} pairs)"
    )


def make_job(seed: int) -> Job:
    rng = random.Random(seed)
    shared_prefix = [1] * rng.choice([0, 40])
    prompt = shared_prefix + rng.choices(range(TOY["vocab_size"]), k=rng.randint(1, 60))
    sampling = {
        "seed": seed,
        "max_tokens": rng.randint(1, 40),
        "top_p": 0.9,
        "repetition_penalty": 1.2,
    }
    return Job(prompt, sampling)


def replies_alone(folder: str) -> list[str]:
    """Returns each job's reply when nothing else runs."""
    replies = []
    with Engine(folder, speculation="off", enable_prefix_caching=False) as engine:
        for seed in range(DISTINCT_JOBS):
            job = make_job(seed)
            (result,) = engine.generate(job.prompt, SamplingParams(**job.sampling), progress=False)
            replies.append(result.outputs[0].text)
    return replies


def spoil(body: str, rng: random.Random) -> str:
    """Returns a request body that the server must refuse."""
    cut_short = body[:-9]
    unknown_field = body.replace("top_p", "top_q")
    negative_token = body.replace("[", "[-5, ")
    nested_deeply = "[" * 9999
    return rng.choice([cut_short, unknown_field, negative_token, nested_deeply])


def reply_text(content: bytes, streamed: bool) -> str:
    parts = [content]
    if streamed:
        events = content.removesuffix(b"data: [DONE]\n\n").split(b"\n\n")
        parts = [event.removeprefix(b"data: ") for event in events if event]
    return "".join(json.loads(part)["choices"][0]["text"] for part in parts)


def visit(url: str, expected: list[str], index: int) -> str:
    """Plays one client, who stays, leaves early or sends nonsense, and returns how it went."""
    rng = random.Random(index)
    (role,) = rng.choices(list(ROLE_WEIGHTS), list(ROLE_WEIGHTS.values()))
    streamed = rng.random() < 0.5

    seed = index % DISTINCT_JOBS
    job = make_job(seed)
    fields = {"prompt": job.prompt, "stream": streamed, **job.sampling}
    if role == "leaves":
        fields["n"] = 3
    body = json.dumps(fields)
    if role == "malformed":
        body = spoil(body, rng)

    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/completions", body)
        if role == "leaves":
            time.sleep(rng.random())
            return "left"
        response = connection.getresponse()
        content = response.read()

    if response.status != http.HTTPStatus.OK:
        return f"{role}: {response.status}"
    if reply_text(content, streamed) != expected[seed]:
        return f"{role}: DIFFERENT"
    return f"{role}: equal"


def read_metrics(url: str) -> dict[str, float]:
    lines = httpx2.get(url.removesuffix("/v1") + "/metrics", trust_env=False).text.splitlines()

    metrics: dict[str, float] = {}
    for line in lines:
        if line.startswith(SHOWN_METRICS):
            name, _, _ = line.partition("{")
            metrics[name] = metrics.get(name, 0) + float(line.split()[-1])
    return metrics


def soak() -> None:
    """Fails if a reply is wrong, a KV block stays in use, or the server's memory grows."""
    outcomes: Counter[str] = Counter()
    megabytes = []
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, TOY)
        expected = replies_alone(folder)
        with (
            running_server(folder, "--num-kv-blocks", "600") as server,
            ThreadPoolExecutor(SOAK_CLIENTS) as pool,
        ):
            visits = pool.map(functools.partial(visit, server.url, expected), range(SOAK_REQUESTS))
            for outcome in visits:
                outcomes[outcome] += 1
                if outcomes.total() % REQUESTS_PER_READING == 0:
                    megabytes.append(round(server.process.memory_info().rss / 1e6))
            time.sleep(1)  # for the server to notice the last clients that left
            metrics = read_metrics(server.url)

    print(dict(outcomes))
    print(f"MB after each {REQUESTS_PER_READING:,} requests: {megabytes}")
    print(metrics)

    holds_blocks = metrics["vllm:kv_cache_usage_perc"] > 0
    grew = megabytes[-1] > MAX_MEMORY_GROWTH * megabytes[1]
    if outcomes.keys() != SOUND_OUTCOMES or holds_blocks or grew:
        sys.exit("the soak failed")


PARTS = {"throughput": throughput, "soak": soak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    PARTS[parser.parse_args().part]()


if __name__ == "__main__":
    main()
