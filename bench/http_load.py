"""Measures the `batch` workload over HTTP beside `Engine.generate`, or soaks a server with unruly clients."""

import argparse
import contextlib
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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from microengine import Engine, SamplingParams
from microengine.bench.load import Client
from microengine.bench.workloads import WORKLOADS
from microengine.cli.bench import tokens_per_second
from random_model import TOY, save_model


@contextlib.contextmanager
def server(*flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "microengine", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        url = next(line.split()[-1] for line in process.stderr if line.startswith("serving on"))

        def show_the_unusual(log: Any) -> None:
            sys.stderr.writelines(line for line in log if not line.startswith("POST "))

        (reader := threading.Thread(target=show_the_unusual, args=[process.stderr])).start()
        try:
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()
            reader.join()


def throughput() -> None:
    workload, engine, ratios = WORKLOADS["batch"], Engine(speculation="off"), []
    with (
        server("--speculation", "off") as (url, _),
        ThreadPoolExecutor(len(workload.lengths)) as pool,
    ):
        client = Client(url)

        def over_http(repeat: int) -> float:
            pairs = zip(workload.prompts(engine.vocab_size, repeat), workload.lengths, strict=True)
            bodies = [
                {"prompt": ids, "max_tokens": n, "ignore_eos": True, **workload.sampling}
                for ids, (_, n) in pairs
            ]
            started = time.perf_counter()
            timings = list(
                pool.map(lambda body: client.stream("/completions", body, started), bodies)
            )
            assert sum(timing.tokens for timing in timings) == workload.tokens
            return workload.tokens / (time.perf_counter() - started)

        for repeat in range(12):
            ratios.append(over_http(repeat) / tokens_per_second(engine, workload, repeat))
    low, median, high = statistics.quantiles(ratios[1:])
    print(
        f"streamed over HTTP: {median:.0%} of Engine.generate (quartiles {low:.0%} to {high:.0%}, 11 pairs)"
    )


def _job(index: int) -> tuple[list[int], dict[str, Any]]:
    rng = random.Random(index % 500)
    prompt = [1] * rng.choice([0, 40]) + rng.choices(range(1000), k=rng.randint(1, 60))
    return prompt, {
        "seed": index % 500,
        "max_tokens": rng.randint(1, 40),
        "top_p": 0.9,
        "repetition_penalty": 1.2,
    }


def _visit(url: str, index: int, expected: list[str]) -> str:
    rng, (prompt, sampling) = random.Random(index), _job(index)
    role, stream = rng.choices(["stays", "leaves", "malformed"], [7, 2, 1])[0], rng.random() < 0.5
    body = json.dumps(
        {"prompt": prompt, "stream": stream, **sampling, **({"n": 3} if role == "leaves" else {})}
    )
    if role == "malformed":
        body = rng.choice(
            [body[:-9], body.replace("top_p", "top_q"), body.replace("[", "[-5, "), "[" * 9999]
        )
    with contextlib.closing(
        http.client.HTTPConnection(url.split("/")[2], timeout=120)
    ) as connection:
        connection.request("POST", "/v1/completions", body)
        if role == "leaves":
            time.sleep(rng.random())
            return "left"
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        return f"{role}: {response.status}"
    parts = [line[6:] for line in content.split(b"\n\n")[:-2]] if stream else [content]
    text = "".join(json.loads(part)["choices"][0]["text"] for part in parts)
    return f"{role}: {'equal' if text == expected[index % 500] else 'DIFFERENT'}"


def soak() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, TOY)
        with Engine(folder, speculation="off", enable_prefix_caching=False) as engine:
            jobs = [
                (prompt, SamplingParams(**sampling)) for prompt, sampling in map(_job, range(500))
            ]
            expected = [engine.generate(*job, progress=False)[0].outputs[0].text for job in jobs]
        with (
            server(folder, "--num-kv-blocks", "600") as (url, process),
            ThreadPoolExecutor(256) as pool,
        ):
            outcomes, megabytes = Counter[str](), []
            for count, outcome in enumerate(
                pool.map(lambda index: _visit(url, index, expected), range(10_000)), 1
            ):
                outcomes[outcome] += 1
                if count % 2000 == 0:
                    megabytes.append(round(process.memory_info().rss / 1e6))
            time.sleep(1)
            with Client(url.removesuffix("/v1")).open("/metrics") as response:
                lines = response.read().decode().splitlines()
    names = "vllm:kv_cache_usage", "vllm:num_requests", "vllm:num_preemptions"
    metrics = {
        line.split("{")[0]: float(line.split()[-1]) for line in lines if line.startswith(names)
    }
    print(f"{dict(outcomes)}\nMB after each 2,000 requests: {megabytes}\n{metrics}")
    sound = (
        outcomes.keys() == {"stays: equal", "left", "malformed: 400"}
        and not metrics["vllm:kv_cache_usage_perc"]
    )
    sys.exit(0 if sound and megabytes[-1] <= 1.02 * megabytes[1] else "the soak failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["throughput", "soak"])
    {"throughput": throughput, "soak": soak}[parser.parse_args().part]()
