"""Speed away from the standard workloads: a long context, a deep queue, AVX2 alone, and a cold start."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import roofline
from microengine import Engine
from microengine.bench.workloads import WORKLOADS, Workload
from microengine.cli.bench import tokens_per_second
from microengine.config import DEFAULT_MODEL
from microengine.models.checkpoint import open_checkpoint

FIRST_TOKEN = {
    "microengine": "import microengine as m; m.Engine(model).generate('Hello', m.SamplingParams(max_tokens=1))",
    "transformers": "import transformers as t; inputs = t.AutoTokenizer.from_pretrained(model)('Hello', "
    "return_tensors='pt'); t.AutoModelForCausalLM.from_pretrained(model).generate(**inputs, max_new_tokens=1)",
}


def report(what: str, ratio: Callable[[int], float], repeats: int) -> None:
    ratios = [ratio(repeat) for repeat in range(1 + repeats)][1:]
    print(
        f"{what}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def context(model: str, repeats: int) -> None:
    spec, workload = open_checkpoint(model, None).spec, Workload([(8000, 65)], {"temperature": 0.0})
    assert spec
    with Engine(model, speculation="off") as engine, tempfile.TemporaryDirectory() as scratch:

        def share(_: int) -> float:
            bandwidth = roofline.measure(Path(scratch)).bytes_per_second
            deltas = engine.stream(workload.prompts(engine.vocab_size, 0)[0], workload.params()[0])
            next(deltas)
            started, steps = time.perf_counter(), sum(len(delta.token_ids) for delta in deltas)
            return (
                steps
                * roofline.bytes_read(spec, 8032, 2)
                / (time.perf_counter() - started)
                / bandwidth
            )

        report("decoding at 8,000 tokens, as a share of bandwidth", share, repeats)


def queue(model: str, repeats: int) -> None:
    batch = WORKLOADS["batch"]
    deep = batch._replace(lengths=10 * batch.lengths)
    with Engine(model, speculation="off") as engine:

        def times(repeat: int) -> float:
            before = tokens_per_second(engine, batch, 2 * repeat)
            during = tokens_per_second(engine, deep if repeat else batch, repeat + 1000)
            return 10 * (before + tokens_per_second(engine, batch, 2 * repeat + 1)) / 2 / during

        report("ten times `batch`, as a multiple of its time", times, repeats)


def avx2(model: str, repeats: int) -> None:
    with (
        Engine(model, speculation="off") as best,
        Engine(model, speculation="off", cpu_kernels="avx2") as narrow,
    ):
        for name, workload in WORKLOADS.items():

            def share(repeat: int, workload: Workload = workload) -> float:
                return tokens_per_second(narrow, workload, repeat) / tokens_per_second(
                    best, workload, repeat
                )

            report(f"`{name}` with AVX2, as a share of its speed", share, repeats)


def start(model: str, repeats: int) -> None:
    folder = open_checkpoint(model, None).folder

    def seconds(code: str) -> float:
        started, script = (
            time.time(),
            f"import sys, time; model = sys.argv[1]; {code}; print(time.time())",
        )
        return (
            float(
                subprocess.check_output(
                    [sys.executable, "-c", script, folder], stderr=subprocess.PIPE
                )
            )
            - started
        )

    ours, theirs = FIRST_TOKEN.values()
    report(
        "a new process's first token, against transformers' time",
        lambda _: seconds(ours) / seconds(theirs),
        repeats,
    )


def main() -> None:
    cases = {case.__name__: case for case in (context, queue, avx2, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments.model, arguments.repeats)


if __name__ == "__main__":
    main()
