"""The most tokens a second that a machine's bandwidth and arithmetic allow on a workload."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from microengine.cli.workloads import Workload
from microengine.models.spec import DecoderSpec
from microengine.runner.host import usable_cores


class Machine(NamedTuple):
    bytes_per_second: float
    float32_flops: float
    bfloat16_flops: float


def measure(folder: Path) -> Machine:
    source, program = Path(__file__).with_name("limits.cpp"), folder / "limits"
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    return Machine(*map(float, subprocess.check_output([program, str(usable_cores())]).split()))


def limit(spec: DecoderSpec, workload: Workload, machine: Machine, weight_bytes: int) -> float:
    """All prompts take one step. Each step takes the longer of its arithmetic, at the best peak, and its reading."""
    heads = spec.head_dim * (2 * spec.num_heads + 2 * spec.num_kv_heads)
    layers = spec.num_layers * spec.hidden_size * (heads + 3 * spec.intermediate_size)
    head, flops = spec.hidden_size * spec.vocab_size, max(machine.float32_flops, machine.bfloat16_flops)
    seconds = 0.0
    for step in range(max(output for _, output in workload.lengths)):
        keys = [prompt + step for prompt, output in workload.lengths if step < output]
        tokens, pairs = (len(keys), sum(keys)) if step else (sum(keys), sum(n * (n + 1) // 2 for n in keys))
        work = 2 * (tokens * layers + len(keys) * head) + 4 * pairs * spec.num_layers * spec.num_heads * spec.head_dim
        read = (layers + head) * weight_bytes + 4 * sum(keys) * spec.num_layers * spec.num_kv_heads * spec.head_dim
        seconds += max(work / flops, read / machine.bytes_per_second)
    return workload.tokens / seconds
