"""The most tokens a second that a machine's bandwidth and arithmetic allow on a workload."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from microengine.bench.workloads import Workload
from microengine.models.spec import DecoderSpec
from microengine.worker.host import usable_cores


class Machine(NamedTuple):
    bytes_per_second: float
    float32_flops: float
    bfloat16_flops: float
    int16_ops: float


def measure(folder: Path) -> Machine:
    source, program = Path(__file__).with_name("limits.cpp"), folder / "limits"
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
    return Machine(*map(float, subprocess.check_output([program, str(usable_cores())]).split()))


def _matrix_elements(spec: DecoderSpec) -> tuple[int, int]:
    """In the layers, and in the output layer."""
    heads = spec.head_dim * (2 * spec.num_heads + 2 * spec.num_kv_heads)
    return spec.num_layers * spec.hidden_size * (
        heads + 3 * spec.intermediate_size
    ), spec.hidden_size * spec.vocab_size


def bytes_read(spec: DecoderSpec, keys: int, weight_bytes: int) -> int:
    """By a step whose sequences have `keys` tokens in all."""
    return (
        sum(_matrix_elements(spec)) * weight_bytes
        + 4 * keys * spec.num_layers * spec.num_kv_heads * spec.head_dim
    )


def limit(spec: DecoderSpec, workload: Workload, machine: Machine, weight_bytes: int) -> float:
    """All prompts take one step. Each step takes the longer of its arithmetic, at the best peaks, and its reading."""
    (layers, head), flops = (
        _matrix_elements(spec),
        max(machine.float32_flops, machine.bfloat16_flops),
    )
    seconds = 0.0
    for step in range(max(output for _, output in workload.lengths)):
        keys = [prompt + step for prompt, output in workload.lengths if step < output]
        tokens, pairs = (
            (len(keys), sum(keys)) if step else (sum(keys), sum(n * (n + 1) // 2 for n in keys))
        )
        matmuls = 2 * (tokens * layers + len(keys) * head) / max(flops, machine.int16_ops)
        attention = 4 * pairs * spec.num_layers * spec.num_heads * spec.head_dim / flops
        seconds += max(
            matmuls + attention,
            bytes_read(spec, sum(keys), weight_bytes) / machine.bytes_per_second,
        )
    return workload.tokens / seconds
