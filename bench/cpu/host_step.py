"""Times the host's share of a decode step of 256 sampled sequences, with a model that does nothing.

A step is timed from planning to the last token's text. What a GPU would compute is left out: the
forward pass does nothing, and the sampling kernel returns tokens that were sampled beforehand.
With `--baseline`, another checkout runs this same script in turn with this one.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import microengine_kernels
from bench.support import checkouts
from bench.support.stepping import submit
from microengine import Engine, SamplingParams

SEQUENCES = 256
COMMON_TOKENS = 20_000
TIMED_STEPS = 200
SAMPLING = {
    "temperature": SamplingParams(temperature=0.6),
    "top-p and a penalty": SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1),
}
ENGINE_OPTIONS: dict[str, Any] = {
    "device": "cpu",
    "num_threads": 1,
    "speculation": "off",
    "max_num_batched_tokens": 4096,
    "num_kv_blocks": 24_000,
}
LOGITS = torch.zeros(SEQUENCES, 1)
# As in real text, a few tokens are frequent and most are rare.
FREQUENCIES = 1 / torch.arange(1, COMMON_TOKENS + 1)


def random_tokens(count: int) -> Tensor:
    return FREQUENCIES.multinomial(count, replacement=True).int()


SAMPLED = itertools.cycle([random_tokens(SEQUENCES) for _ in range(1000)])


def sample_nothing(logits: Tensor, *_: object) -> Tensor:
    return next(SAMPLED)[: logits.shape[0]]


def compile_nothing(*_: object) -> Callable[[microengine_kernels.Batch], Tensor]:
    return lambda batch: LOGITS[: batch.output_rows.shape[0]]


@contextlib.contextmanager
def idle_model() -> Iterator[None]:
    """Makes the forward pass free in every engine that starts on the CPU meanwhile."""
    kernels = microengine_kernels.CpuKernels(microengine_kernels.available_instruction_sets()[0], 1)
    backend = microengine_kernels.select_backend(torch.device("cpu"), kernels)
    with mock.patch.object(type(backend), "compile", compile_nothing):
        yield


def seconds_per_step(engine: Engine, params: SamplingParams, overlapped: bool) -> float:
    """Returns the mean time of a step, once all the sequences are decoding."""
    core = engine.internals.core
    core.overlaps = overlapped
    params = params.replace(max_tokens=None, ignore_eos=True)
    requests = []
    deltas: list[object] = []
    for _ in range(SEQUENCES):
        prompt = random_tokens(random.randint(100, 1024)).tolist()
        requests.append(submit(engine, prompt, params, deltas.append))
    while not all(request.sampling.output for request in requests):
        core.step()

    deltas.clear()
    started = time.perf_counter()
    for _ in range(TIMED_STEPS):
        core.step()
        if len(deltas) != SEQUENCES:
            raise RuntimeError(f"a step gave {len(deltas)} tokens")
        deltas.clear()
    seconds = time.perf_counter() - started
    core.abort(requests)
    core.step()
    return seconds / TIMED_STEPS


@mock.patch("microengine_kernels.sampling.sample", sample_nothing)
def measure() -> dict[str, float]:
    """Returns each case's microseconds a step. Overlapped steps are how a GPU runs."""
    with idle_model():
        engine = Engine(**ENGINE_OPTIONS)
    for token in range(COMMON_TOKENS):  # the tokenizer works out a token's bytes only once
        engine.internals.inputs.tokenizer.token_bytes(token)
    results = {}
    for name, params in SAMPLING.items():
        for suffix, overlapped in (("", False), (", overlapped", True)):
            runs = [seconds_per_step(engine, params, overlapped) for _ in range(3)]
            results[name + suffix] = 1e6 * statistics.median(runs)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checkouts.add_flags(parser)
    arguments = parser.parse_args()
    if arguments.baseline is None:
        json.dump(measure(), sys.stdout, indent=2)
    else:
        checkouts.compare(["-m", "bench.cpu.host_step"], arguments, unit="us a step")


if __name__ == "__main__":
    main()
