"""Measures speed away from the standard workloads.

The cases are a long context, a deep queue, a small batch, and a cold start.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.support import roofline
from microengine import Engine, SamplingParams
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import GREEDY, WORKLOADS, Workload
from microengine.config import DEFAULT_MODEL

LONG_PROMPT_TOKENS = 8000
SHARED_PROMPT_TOKENS = 4096
DECODE_STEPS = 64
QUEUE_DEPTH = 10  # in multiples of the `batch` workload

# Each prints the time at which it is done.
OUR_FIRST_TOKEN = """
import sys, time
import microengine
microengine.Engine(sys.argv[1]).generate("Hello", microengine.SamplingParams(max_tokens=1))
print(time.time())
"""
IMPORT_TORCH = """
import time, torch
print(time.time())
"""


def report(what: str, ratios: list[float]) -> None:
    """Prints the median and range of the ratios, leaving out the first, which warmed up."""
    timed = ratios[1:]
    spread = f"{min(timed):.2f} to {max(timed):.2f}"
    print(f"{what}: {statistics.median(timed):.2f} ({spread})", flush=True)


def decode_steps_per_second(engine: Engine, workload: Workload) -> float:
    """Times a workload of one request, from its first token on."""
    (prompt,) = workload.prompts(engine.vocab_size, repeat=0)
    (params,) = workload.params()
    deltas = engine.stream(prompt, params)
    next(deltas)

    started = time.perf_counter()
    steps = sum(len(delta.token_ids) for delta in deltas)
    return steps / (time.perf_counter() - started)


def long_context(model: str, repeats: int) -> None:
    """Measures how much of the memory's bandwidth decoding uses after a long prompt."""
    sizes = roofline.ModelSizes.of(model)
    workload = Workload([(LONG_PROMPT_TOKENS, 1 + DECODE_STEPS)], GREEDY)
    mean_keys = LONG_PROMPT_TOKENS + DECODE_STEPS // 2
    bytes_per_step = roofline.bytes_read(sizes, mean_keys, bytes_per_weight=2)

    shares = []
    with Engine(model, speculation="off") as engine, tempfile.TemporaryDirectory() as scratch:
        for _ in range(1 + repeats):
            bandwidth = roofline.measure(Path(scratch)).bytes_per_second
            shares.append(decode_steps_per_second(engine, workload) * bytes_per_step / bandwidth)
    report("decoding at 8,000 tokens, as a share of bandwidth", shares)


def deep_queue(model: str, repeats: int) -> None:
    """Times many times the `batch` workload, against `batch` itself just before and after."""
    batch = WORKLOADS["batch"]
    deep = batch._replace(lengths=QUEUE_DEPTH * batch.lengths)

    multiples = []
    with Engine(model, speculation="off") as engine:
        for repeat in range(1 + repeats):
            workload = batch if repeat == 0 else deep  # warming up need not take as long
            before = tokens_per_second(engine, batch, 2 * repeat)
            during = tokens_per_second(engine, workload, 1000 + repeat)
            after = tokens_per_second(engine, batch, 2 * repeat + 1)
            multiples.append(QUEUE_DEPTH * statistics.mean([before, after]) / during)
    report("ten times `batch`, as a multiple of its time", multiples)


def step_seconds(engine: Engine, prompt: list[int], rows: int) -> float:
    """Returns the median time of a decode step of `rows` replies to one prompt."""
    params = SamplingParams(n=rows, max_tokens=DECODE_STEPS, ignore_eos=True, temperature=0)
    times = [time.perf_counter() for delta in engine.stream(prompt, params) if delta.index == 0]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def small_batch(model: str, repeats: int) -> None:
    """Compares a step of 16 rows with a step of one, after a short prompt and a long one."""
    with Engine(model, speculation="off") as engine:
        for length in (32, SHARED_PROMPT_TOKENS):
            (prompt,) = Workload([(length, 1)], GREEDY).prompts(engine.vocab_size, repeat=0)
            multiples = [
                step_seconds(engine, prompt, rows=16) / step_seconds(engine, prompt, rows=1)
                for _ in range(1 + repeats)
            ]
            report(f"16 replies to {length} tokens, as a multiple of one's step", multiples)


def seconds_until_done(script: str, model: str) -> float:
    started = time.time()
    output = subprocess.check_output([sys.executable, "-c", script, model], stderr=subprocess.PIPE)
    return float(output) - started


def cold_start(model: str, repeats: int) -> None:
    """Times a new process from its start to its first token, against a bare `import torch`."""
    ratios = []
    for _ in range(1 + repeats):
        ours = seconds_until_done(OUR_FIRST_TOKEN, model)
        ratios.append(ours / seconds_until_done(IMPORT_TORCH, model))
    report("a new process's first token, against `import torch`", ratios)


CASES = {"context": long_context, "queue": deep_queue, "rows": small_batch, "start": cold_start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    for name in arguments.cases:
        CASES[name](arguments.model, arguments.repeats)


if __name__ == "__main__":
    main()
