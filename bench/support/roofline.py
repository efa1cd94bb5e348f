"""Finds the most tokens a second that a machine's bandwidth and arithmetic allow on a workload."""

import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from microengine.bench.workloads import Workload
from microengine.models.checkpoint import open_checkpoint
from microengine.startup.host import usable_cores

KV_BYTES_PER_CHANNEL = 4  # a 16-bit key and a 16-bit value


class Machine(NamedTuple):
    """A machine's peak rates, in the order in which limits.cpp prints them."""

    bytes_per_second: float
    float32_flops: float
    int16_ops: float


class ModelSizes(NamedTuple):
    """The sizes of a Llama-like model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, model: str) -> "ModelSizes":
        config: Any = open_checkpoint(model, None).config.get_text_config()
        default_head_dim = config.hidden_size // config.num_attention_heads
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or default_head_dim,
        )


class StepWork(NamedTuple):
    """What one step of a workload has to do."""

    sequences: int
    tokens: int  # that go through the layers
    keys: int  # that all its sequences hold
    query_key_pairs: int


def measure(folder: Path) -> Machine:
    """Runs limits.cpp on the usable cores. It is compiled into `folder` if need be."""
    source = Path(__file__).with_name("limits.cpp")
    program = folder / "limits"
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        compiler = os.environ.get("CXX", "c++")
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread"]
        subprocess.run([compiler, *flags, source, "-o", program], check=True)

    output = subprocess.check_output([program, str(usable_cores())])
    return Machine(*map(float, output.split()))


def bytes_read(sizes: ModelSizes, keys: int, bytes_per_weight: int) -> int:
    """Returns the bytes that a step reads, if its sequences hold `keys` tokens in all."""
    weights = _layer_weights(sizes) + _output_weights(sizes)
    kv_channels = sizes.num_layers * sizes.num_kv_heads * sizes.head_dim
    return weights * bytes_per_weight + keys * kv_channels * KV_BYTES_PER_CHANNEL


def limit(sizes: ModelSizes, workload: Workload, machine: Machine, bytes_per_weight: int) -> float:
    """Returns the most tokens/s. A step takes the longer of its arithmetic and its reading."""
    seconds = 0.0
    for step in range(max(workload.output_lengths)):
        work = _step_work(workload, step)
        reading = bytes_read(sizes, work.keys, bytes_per_weight) / machine.bytes_per_second
        seconds += max(_arithmetic_seconds(sizes, work, machine), reading)
    return workload.tokens / seconds


def _step_work(workload: Workload, step: int) -> StepWork:
    """Step 0 reads all the prompts. Each later one decodes a token of every unfinished request."""
    contexts = [prompt + step for prompt, output in workload.lengths if step < output]
    keys = sum(contexts)
    if step == 0:
        causal_pairs = sum(length * (length + 1) // 2 for length in contexts)
        return StepWork(len(contexts), tokens=keys, keys=keys, query_key_pairs=causal_pairs)
    return StepWork(len(contexts), tokens=len(contexts), keys=keys, query_key_pairs=keys)


def _arithmetic_seconds(sizes: ModelSizes, work: StepWork, machine: Machine) -> float:
    """Returns the time that a step's matmuls and attention take at the machine's best peak."""
    peak = max(machine.float32_flops, machine.int16_ops)

    # A product counts as two operations, and attention has one for the key and one for the value.
    products = work.tokens * _layer_weights(sizes) + work.sequences * _output_weights(sizes)
    attention_products = (
        2 * work.query_key_pairs * sizes.num_layers * sizes.num_heads * sizes.head_dim
    )
    return 2 * (products + attention_products) / peak


def _layer_weights(sizes: ModelSizes) -> int:
    """Counts the elements of all the layers' matrices."""
    attention_width = sizes.head_dim * (2 * sizes.num_heads + 2 * sizes.num_kv_heads)  # q, o, k, v
    mlp_width = 3 * sizes.intermediate_size  # gate, up, down
    return sizes.num_layers * sizes.hidden_size * (attention_width + mlp_width)


def _output_weights(sizes: ModelSizes) -> int:
    return sizes.hidden_size * sizes.vocab_size
