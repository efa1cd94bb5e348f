"""Shows how long a GPU idles while it decodes, and what it costs to offload the sampler.

It uses random weights of Qwen3-0.6B's shape.
"""

import argparse
import functools
import random
import statistics
import tempfile
from typing import Literal

import torch

from bench.gpu import workloads
from bench.gpu.job import Requests
from bench.gpu.measure import HISTORY_TOKENS, LOGIT_SPREAD, DeviceEvent, call_seconds, device_events
from bench.support.random_model import QWEN3_06B, TOY, save_model
from bench.support.stepping import submit
from microengine import Engine, EngineConfig, SamplingParams
from microengine.core.engine import EngineCore
from microengine.core.sampling.sampler import Sampler
from microengine.core.sampling.state import SamplingState
from microengine.startup.devices import place
from microengine_kernels.transfer import upload

WARM_UP_CALLS = 2
TIMED_CALLS = 10
PROFILED_STEPS = 30

SamplerDevice = Literal["model", "cpu"]


class SamplerStep:
    """A batch of random logits that the sampler can sample from again and again."""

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


def report_sampler(
    device: torch.device, vocab_size: int, rows: int, sampler_device: SamplerDevice
) -> None:
    """Prints the time and the device memory that a step of the sampler takes."""
    logits = (torch.randn(rows, vocab_size, device=device) * LOGIT_SPREAD).bfloat16()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        bytes_before = torch.cuda.memory_allocated(device)
    step = SamplerStep(logits, sampler_device)
    times = call_seconds([step.run] * (WARM_UP_CALLS + TIMED_CALLS))
    seconds = statistics.median(times[WARM_UP_CALLS:])

    where = {"model": "on the device", "cpu": "offloaded"}[sampler_device]
    line = f"sampler {where}, {rows} rows: {seconds * 1e3:.2f} ms"
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device) - bytes_before
        line += f", {peak_bytes / 2**20:.1f} MiB of device memory"
    print(line, flush=True)


def run_steps(core: EngineCore) -> None:
    for _ in range(PROFILED_STEPS):
        core.step()


def profile_decoding(engine: Engine, workload: Requests) -> list[DeviceEvent]:
    """Returns what ran on the device during some decode steps."""
    core = engine.internals.core
    prompts = workload.prompts(engine.vocab_size, repeat=0)
    requests = []
    for prompt, options in zip(prompts, workload.options(), strict=True):
        requests.append(submit(engine, prompt, SamplingParams(**options)))
    while not all(request.sampling.output for request in requests):  # past the prompts
        core.step()

    events = device_events(functools.partial(run_steps, core))
    core.abort(requests)
    return events


def idle_share(events: list[DeviceEvent]) -> float:
    """Returns the share of the time in which nothing ran. Chained kernels overlap."""
    idle = 0.0
    busy_until = events[0].start
    for event in events:
        idle += max(event.start - busy_until, 0)
        busy_until = max(event.end, busy_until)
    return idle / (busy_until - events[0].start)


def report_idling(engine: Engine, name: str, workload: Requests) -> None:
    events = profile_decoding(engine, workload)
    if events:
        print(f"{name}: the device idles {idle_share(events):.1%} of a decode step")
    else:
        print(f"{name}: the profiler saw nothing run on a device")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try the script")
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA card; --device cpu --toy tries the script without one")

    shape = QWEN3_06B
    scale = 1
    if arguments.toy:
        shape = TOY
        scale = workloads.TOY_SCALE

    for rows in (1, 256):
        report_sampler(device, shape["vocab_size"], rows, "model")
        report_sampler(device, shape["vocab_size"], rows, "cpu")

    timed = workloads.timed_workloads(scale)
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, shape, device)
        with Engine(folder, device=str(device), speculation="off") as engine:
            for name in (workloads.SINGLE, workloads.BATCH):
                report_idling(engine, name, timed[name].requests)


if __name__ == "__main__":
    main()
