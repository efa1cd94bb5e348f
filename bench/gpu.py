"""Runs the GPU tests and workloads offline, on random weights of Qwen3-0.6B's shape.

It is meant to fit in ten minutes.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers

from microengine import Engine, EngineConfig, SamplingParams
from microengine.bench.throughput import repeated_speeds
from microengine.bench.workloads import GREEDY, Workload, random_lengths
from microengine.sampling.sampler import Sampler
from microengine.sampling.state import SamplingState
from microengine.worker.devices import place
from microengine.worker.kv_cache import bytes_per_token
from microengine_kernels.transfer import upload
from random_model import QWEN3_06B, TOY, save_model
from transformers_batching import generation_config

TOY_SCALE = 32  # --toy divides every length by this
WARM_UP_CALLS = 2
TIMED_CALLS = 10
PROFILED_STEPS = 30
HISTORY_TOKENS = 500
PEER_TIMEOUT_SECONDS = 100
DEVICE_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")

SamplerDevice = Literal["model", "cpu"]


class Interval(NamedTuple):
    start: float
    end: float


class SamplerStep:
    """A batch of random logits that the sampler can draw from again and again."""

    def __init__(self, logits: torch.Tensor, sampler_device: SamplerDevice) -> None:
        rows, vocab_size = logits.shape
        params = SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
        histories = [random.sample(range(vocab_size), HISTORY_TOKENS) for _ in range(rows)]
        placement = place(EngineConfig(device=str(logits.device), sampler_device=sampler_device))

        self._logits = logits
        self._draws = [(SamplingState(params, history), ()) for history in histories]
        self._sampler = Sampler(vocab_size, placement.cpu_kernels, logits.device, placement.offload)

    def run(self) -> None:
        work = self._sampler.prepare(self._draws)
        self._sampler.sample(self._logits, work, upload(work.uploads, self._logits.device)).wait()


def make_workloads(scale: int) -> dict[str, Workload]:
    """Returns the two GPU workloads, with their counts and lengths divided by `scale`."""
    lengths = random_lengths(requests=256 // scale, shortest=100, longest=1024)
    scaled = [(prompt // scale, output // scale) for prompt, output in lengths]
    return {
        "gpu-batch": Workload(scaled, {"temperature": 0.6}),
        "gpu-single": Workload([(128 // scale, 512 // scale)], GREEDY),
    }


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Times a call, together with whatever it leaves running on the device."""
    times = []
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[WARM_UP_CALLS:])


def measure_bandwidth(device: torch.device, scale: int) -> float:
    """Prints and returns the bytes a second at which the device reads its memory."""
    memory = torch.zeros(2**30 // scale, device=device)
    bandwidth = memory.nbytes / median_seconds(memory.sum, device)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name} reads {bandwidth / 1e9:.0f} GB/s")
    return bandwidth


def bytes_read(engine: Engine, workload: Workload) -> int:
    """Returns the least that decoding must read: the weights and the KV cache, once a step."""
    model = engine._core.worker.model
    keys = sum(prompt * output + output * output // 2 for prompt, output in workload.lengths)
    steps = max(workload.output_lengths)
    return keys * bytes_per_token([model]) + steps * model.weight_bytes


def profile_decoding(engine: Engine, workload: Workload) -> list[Interval]:
    """Returns when kernels and copies ran on the device during some decode steps, in order."""
    core = engine._core
    prompts = workload.prompts(engine.vocab_size, repeat=99)
    requests = []
    for prompt, params in zip(prompts, workload.params(), strict=True):
        (request,) = core.inputs.requests(prompt, params)
        core.submit(request, lambda _: None)
        requests.append(request)
    while not all(request.sampling.output for request in requests):  # past the prompts
        core.step()

    activities = torch.profiler.supported_activities() - {torch.profiler.ProfilerActivity.CPU}
    with torch.profiler.profile(activities=activities or None) as profile:
        for _ in range(PROFILED_STEPS):
            core.step()
    core.abort(requests)

    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    return sorted(
        Interval(start=event["ts"], end=event["ts"] + event["dur"])
        for event in events
        if event.get("cat") in DEVICE_EVENTS
    )


def idle_share(busy: list[Interval]) -> float:
    """Returns the share of the time that falls between the intervals."""
    idle = sum(max(later.start - earlier.end, 0) for earlier, later in itertools.pairwise(busy))
    return idle / (busy[-1].end - busy[0].start)


def report_sampler(
    device: torch.device, vocab_size: int, rows: int, sampler_device: SamplerDevice
) -> None:
    """Prints the time and the device memory that a step of the sampler takes."""
    logits = (torch.randn(rows, vocab_size, device=device) * 3).bfloat16()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        bytes_before = torch.cuda.memory_allocated(device)
    seconds = median_seconds(SamplerStep(logits, sampler_device).run, device)

    where = {"model": "on the device", "cpu": "offloaded"}[sampler_device]
    line = f"sampler {where}, {rows} rows: {seconds * 1e3:.2f} ms"
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device) - bytes_before
        line += f", {peak_bytes / 2**20:.1f} MiB of device memory"
    print(line, flush=True)


def report_workload(engine: Engine, name: str, workload: Workload, bandwidth: float) -> None:
    """Prints the engine's speed, its share of the limit, and how long the device idles."""
    speed = statistics.median(repeated_speeds(engine, workload, repeats=3))
    limit = workload.tokens * bandwidth / bytes_read(engine, workload)
    line = f"{name}: {speed:,.0f} tokens/s, {speed / limit:.0%} of the bandwidth limit"

    busy = profile_decoding(engine, workload)
    if busy:
        line += f"; the device idles {idle_share(busy):.1%} of a decode step"
    print(line, flush=True)


def transformers_speed(
    folder: str, device: torch.device, workload: Workload, vocab_size: int
) -> float:
    """Returns the tokens/s of transformers' `generate_batch`.

    That takes one output length for all requests, so each gets the mean.
    """
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    model.to(device)

    mean_length = workload.tokens // len(workload.lengths)
    config = generation_config(workload.sampling, max_new_tokens=mean_length)
    if device.type == "cuda":
        limits = transformers.ContinuousBatchingConfig()
    else:
        limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)

    started = time.perf_counter()
    prompts = workload.prompts(vocab_size, repeat=1)
    results = model.generate_batch(prompts, config, limits, progress_bar=False)
    seconds = time.perf_counter() - started
    return sum(len(result.generated_tokens) for result in results.values()) / seconds


def report_transformers(folder: str, name: str) -> None:
    """Prints transformers' speed on a workload. It runs in a process that can time out."""
    command = [sys.executable, __file__, *sys.argv[1:], "--peer", folder, name]
    try:
        output = subprocess.check_output(command, text=True, timeout=PEER_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        result = f"not finished in {PEER_TIMEOUT_SECONDS} s"
    else:
        result = f"{float(output.split()[-1]):,.0f} tokens/s"
    print(f"{name}, transformers' generate_batch: {result}", flush=True)


def run_gpu_tests() -> int:
    command = [sys.executable, "-m", "pytest", "-q", "--gpu", "--tb=short"]
    return subprocess.call(command, cwd=Path(__file__).parent.parent)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument(
        "--toy", action="store_true", help="a tiny model and short workloads, to try the script"
    )
    parser.add_argument("--skip-tests", action="store_true")
    # `report_transformers` gives this a folder and a workload's name.
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("there is no CUDA card; --device cpu --toy tries the script without one")

    shape = QWEN3_06B
    scale = 1
    if arguments.toy:
        shape = TOY
        scale = TOY_SCALE
    workloads = make_workloads(scale)

    if arguments.peer:
        folder, name = arguments.peer
        print(transformers_speed(folder, device, workloads[name], shape["vocab_size"]))
        return 0

    status = 0
    if not arguments.skip_tests:
        status = run_gpu_tests()

    bandwidth = measure_bandwidth(device, scale)
    for rows in (1, 256):
        report_sampler(device, shape["vocab_size"], rows, "model")
        report_sampler(device, shape["vocab_size"], rows, "cpu")

    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, shape)
        with Engine(folder, device=str(device), speculation="off") as engine:
            for name, workload in workloads.items():
                report_workload(engine, name, workload, bandwidth)
        for name in workloads:
            report_transformers(folder, name)
    return status


if __name__ == "__main__":
    sys.exit(main())
