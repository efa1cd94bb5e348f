"""Measures the job on its standard input, for run.py, and reports times in seconds.

For a model with files, it uses only the engine's public API, so it also runs on an older commit.
"""

import contextlib
import functools
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

import microengine
from bench.gpu.job import OTHER_LOGPROBS, OTHER_TOKENS, Job, Requests, SamplerCase, report
from bench.support.random_model import weights_in_memory
from microengine import Engine, SamplingParams

SAMPLER_CALLS = 15
HISTORY_TOKENS = 500
LOGIT_SPREAD = 3
HEAD_START_CYCLES = 50_000_000  # about 30 ms, in which the host can prepare 256 rows
DEVICE_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")


class DeviceEvent(NamedTuple):
    """A kernel or a copy. Its times are in seconds."""

    start: float
    end: float
    name: str


def generation_seconds(engine: Engine, requests: Requests, repeat: int) -> float:
    prompts = requests.prompts(engine.vocab_size, repeat)
    params = [SamplingParams(**options) for options in requests.options()]

    started = time.perf_counter()
    results = engine.generate(prompts, params, progress=False)
    seconds = time.perf_counter() - started

    if [len(result.outputs[0].token_ids) for result in results] != requests.output_lengths:
        sys.exit("a request of the workload ended early")
    return seconds


def report_differences(engine: Engine, requests: Requests) -> None:
    """Reports how many seeded requests get another reply in a batch than alone."""
    prompts = requests.prompts(engine.vocab_size, repeat=0)
    params = [
        SamplingParams(seed=seed, logprobs=1, **options)
        for seed, options in enumerate(requests.options())
    ]
    batched = engine.generate(prompts, params, progress=False)

    other_logprobs = 0
    other_tokens = 0
    for prompt, own_params, in_batch in zip(prompts, params, batched, strict=True):
        # The salt hides the keys and values that the batch left in the prefix cache.
        (alone,) = engine.generate(prompt, own_params.replace(cache_salt="alone"), progress=False)
        other_logprobs += alone.outputs[0].logprobs != in_batch.outputs[0].logprobs
        other_tokens += alone.outputs[0].token_ids != in_batch.outputs[0].token_ids
    report(OTHER_LOGPROBS, other_logprobs)
    report(OTHER_TOKENS, other_tokens)


def device_events(work: Callable[[], object]) -> list[DeviceEvent]:
    """Returns what ran on the device during a call, in order."""
    activities = torch.profiler.supported_activities() - {torch.profiler.ProfilerActivity.CPU}
    with torch.profiler.profile(activities=activities or None) as profile:
        work()

    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    return sorted(
        DeviceEvent(event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6, event["name"])
        for event in events
        if event.get("cat") in DEVICE_EVENTS
    )


def triton_spans(events: list[DeviceEvent]) -> list[float]:
    """Returns how long each run of Triton kernels took, with the gaps between them.

    A Triton kernel has a plain name, where torch's have C++ signatures.
    """
    spans = []
    for is_triton, group in itertools.groupby(events, lambda event: event.name.isidentifier()):
        run = list(group)
        if is_triton:
            spans.append(run[-1].end - run[0].start)
    return spans


def call_seconds(calls: list[Callable[[], object]]) -> list[float]:
    """Times each call on the host."""
    times = []
    for call in calls:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def call_with_head_start(calls: list[Callable[[], object]]) -> None:
    """Stalls the GPU before each call, so that its kernels queue up as they do behind a model."""
    for call in calls:
        torch.cuda._sleep(HEAD_START_CYCLES)
        call()
        torch.cuda.synchronize()


def sampler_seconds(case: SamplerCase, vocab_size: int, device: torch.device) -> float:
    """Returns the time of the sampler's kernels on a GPU, or of the whole call elsewhere."""
    torch.manual_seed(0)
    logits = (torch.randn(case.num_rows, vocab_size, device=device) * LOGIT_SPREAD).bfloat16()
    histories = None
    if "repetition_penalty" in case.sampling:
        histories = torch.randint(vocab_size, (case.num_rows, HISTORY_TOKENS)).tolist()

    calls: list[Callable[[], object]] = []
    for seed in range(SAMPLER_CALLS):
        params = SamplingParams(seed=seed, **case.sampling)
        calls.append(functools.partial(microengine.sample, logits, params, histories))
    calls[0]()  # compiles

    if device.type != "cuda":
        return statistics.median(call_seconds(calls))
    with torch.cuda.device(device):
        events = device_events(functools.partial(call_with_head_start, calls))
    return statistics.median(triton_spans(events))


def main() -> None:
    job = msgspec.json.decode(sys.stdin.read(), type=Job)
    print(f"measuring {Path(microengine.__file__).parent}", file=sys.stderr)

    weights = contextlib.nullcontext() if job.has_weights else weights_in_memory(job.device)
    with weights, Engine(job.folder, device=job.device, **job.engine_options) as engine:
        for name, workload in job.workloads.items():
            report(name, workload.median_seconds(functools.partial(generation_seconds, engine)))
        report_differences(engine, job.seeded)

    # These come last, since the profiler can slow the launches that follow it.
    for name, case in job.sampler_cases.items():
        report(name, sampler_seconds(case, job.vocab_size, torch.device(job.device)))


if __name__ == "__main__":
    main()
