"""Runs the GPU tests and workloads offline, on random weights of Qwen3-0.6B's shape. Meant to fit in ten minutes."""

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
from typing import Any

import torch
import transformers

from microengine import Engine, EngineConfig, SamplingParams
from microengine.bench.workloads import Workload
from microengine.cli.bench import tokens_per_second
from microengine.sampling.sampler import Sampler
from microengine.sampling.state import SamplingState
from microengine.worker.devices import place
from microengine_kernels.transfer import send
from random_model import QWEN3_06B, TOY, save_model


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(12):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def bytes_read(engine: Engine, workload: Workload) -> int:
    """The least that decoding must read: the weights once a step, and each request's keys and values."""
    runner = engine._core.runner
    keys = sum(prompt * output + output * output // 2 for prompt, output in workload.lengths)
    steps = max(output for _, output in workload.lengths)
    return keys * runner.block_bytes // runner.block_size + steps * runner.model.weight_bytes


def idle_share(engine: Engine, workload: Workload) -> float | None:
    """Of 30 decode steps, the time in which no kernel or copy ran."""
    core = engine._core
    prompts = workload.prompts(engine.vocab_size, repeat=99)
    requests = [
        core.inputs.requests(*job)[0] for job in zip(prompts, workload.params(), strict=True)
    ]
    for request in requests:
        core.submit(request, lambda _: None)
    while not all(request.sampling.output for request in requests):
        core.step()
    with tempfile.TemporaryDirectory() as folder:
        activities = torch.profiler.supported_activities() - {torch.profiler.ProfilerActivity.CPU}
        with torch.profiler.profile(activities=activities or None) as profile:
            for _ in range(30):
                core.step()
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    core.abort(requests)
    busy = sorted(
        (e["ts"], e["ts"] + e["dur"])
        for e in events
        if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    )
    if not busy:
        return None
    idle = sum(max(start - end, 0) for (_, end), (start, _) in itertools.pairwise(busy))
    return float(idle / (busy[-1][1] - busy[0][0]))


def report_sampler(device: torch.device, size: int, rows: int, offload: bool) -> None:
    placement = place(
        EngineConfig(device=str(device), sampler_device="cpu" if offload else "model")
    )
    logits = (torch.randn(rows, size, device=device) * 3).bfloat16()
    params = SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
    draws = [(SamplingState(params, random.sample(range(size), 500)), ()) for _ in range(rows)]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    sampler = Sampler(size, placement.cpu_kernels, device, placement.offload)

    def step() -> None:
        work = sampler.prepare(draws)
        sampler(logits, work, send(work.uploads, device)).wait()

    where = "offloaded" if offload else "on the device"
    line = f"sampler {where}, {rows} rows: {median_seconds(step, device) * 1e3:.2f} ms"
    if device.type == "cuda":
        line += f", {(torch.cuda.max_memory_allocated(device) - before) / 2**20:.1f} MiB of device memory"
    print(line, flush=True)


def transformers_speed(
    folder: str, device: torch.device, workload: Workload, vocab_size: int
) -> float:
    """`generate_batch` takes one length for all, so each request gets the mean."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    model.to(device)
    temperature, length = workload.sampling["temperature"], workload.tokens // len(workload.lengths)
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_k": 0}
        if temperature
        else {"do_sample": False}
    )
    config = transformers.GenerationConfig(
        max_new_tokens=length, eos_token_id=-1, pad_token_id=0, **sampling
    )
    sizes: dict[str, Any] = (
        {} if device.type == "cuda" else {"num_blocks": 16, "max_batch_tokens": 256}
    )
    limits = transformers.ContinuousBatchingConfig(**sizes)
    started = time.perf_counter()
    results = model.generate_batch(
        workload.prompts(vocab_size, 1), config, limits, progress_bar=False
    )
    return sum(len(result.generated_tokens) for result in results.values()) / (
        time.perf_counter() - started
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument(
        "--toy", action="store_true", help="a tiny model and short workloads, to try the script"
    )
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument(
        "--peer", nargs=2, help=argparse.SUPPRESS
    )  # FOLDER WORKLOAD, in a process that can time out
    arguments = parser.parse_args()
    device, shape, scale = (
        arguments.device,
        TOY if arguments.toy else QWEN3_06B,
        32 if arguments.toy else 1,
    )
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("there is no CUDA card; --device cpu --toy tries the script without one")
    rng = random.Random(0)
    lengths = [
        (rng.randint(100, 1024) // scale, rng.randint(100, 1024) // scale)
        for _ in range(256 // scale)
    ]
    workloads = {
        "gpu-batch": Workload(lengths, {"temperature": 0.6}),
        "gpu-single": Workload([(128 // scale, 512 // scale)], {"temperature": 0.0}),
    }
    if arguments.peer:
        folder, name = arguments.peer
        return print(transformers_speed(folder, device, workloads[name], shape["vocab_size"]))

    tests = [sys.executable, "-m", "pytest", "-q", "--gpu", "--tb=short"]
    status = (
        0
        if arguments.skip_tests
        else subprocess.run(tests, cwd=Path(__file__).parent.parent).returncode
    )
    memory = torch.zeros(2**30 // scale, device=device)
    bandwidth = memory.nbytes / median_seconds(memory.sum, device)
    del memory
    print(
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device} reads {bandwidth / 1e9:.0f} GB/s"
    )
    for rows, offload in itertools.product((1, 256), (False, True)):
        report_sampler(device, shape["vocab_size"], rows, offload)

    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, shape)
        with Engine(folder, device=str(device), speculation="off") as engine:
            for name, workload in workloads.items():
                speed = statistics.median(
                    [tokens_per_second(engine, workload, repeat) for repeat in range(4)][1:]
                )
                limit, idle = (
                    workload.tokens * bandwidth / bytes_read(engine, workload),
                    idle_share(engine, workload),
                )
                idling = "" if idle is None else f"; the device idles {idle:.1%} of a decode step"
                print(
                    f"{name}: {speed:,.0f} tokens/s, {speed / limit:.0%} of the bandwidth limit{idling}",
                    flush=True,
                )
        for name in workloads:
            command = [sys.executable, __file__, *sys.argv[1:], "--peer", folder, name]
            try:
                peer = subprocess.run(
                    command, stdout=subprocess.PIPE, text=True, timeout=100, check=True
                )
                print(
                    f"{name}, transformers' generate_batch: {float(peer.stdout.split()[-1]):,.0f} tokens/s",
                    flush=True,
                )
            except subprocess.TimeoutExpired:
                print(f"{name}, transformers' generate_batch: not finished in 100 s", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
