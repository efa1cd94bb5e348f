"""A GPU's measured limits, and the least work that a workload asks of it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from bench.gpu.job import Requests
from bench.support.random_model import Shape
from bench.support.weight_counts import WeightCounts

VALUE_BYTES = 2  # of a bfloat16

_READ_FLOATS = 2**30
_MATRIX_SIZE = 8192
_ROUNDS = 5
_CALLS_PER_ROUND = 10


class Work(NamedTuple):
    """The least that must be read from memory, and computed."""

    bytes_read: float
    flops: float


class Limits(NamedTuple):
    """How fast a device reads its memory, and multiplies bfloat16 matrices."""

    bytes_per_second: float
    flops_per_second: float

    def share(self, work: Work, seconds: float) -> str:
        """Says how near the work came to whichever limit is the tighter for it."""
        of_bandwidth = work.bytes_read / self.bytes_per_second / seconds
        of_matmul = work.flops / self.flops_per_second / seconds
        if of_bandwidth >= of_matmul:
            return f"{of_bandwidth:.0%} of bandwidth"
        return f"{of_matmul:.0%} of FLOP/s"


def measure_limits(device: torch.device, scale: int) -> Limits:
    """Times a sum and a matmul, whose sizes are divided by `scale`."""
    memory = torch.rand(_READ_FLOATS // scale, device=device)
    size = _MATRIX_SIZE // scale
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    return Limits(
        bytes_per_second=memory.nbytes / _best_seconds(memory.sum, device),
        flops_per_second=2 * size**3 / _best_seconds(lambda: matrix @ matrix.T, device),
    )


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Returns a call's time in the best of a few rounds."""
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times) / _CALLS_PER_ROUND


def least_work(shape: Shape, requests: Requests) -> Work:
    """Counts the matmuls and attention, and a read of the weights and KV cache for each step.

    Only one token's experts count as read, so a batch of a mixture's tokens reads more than this.
    """
    weights = WeightCounts.of(shape)
    num_layers = weights.attention_layers
    query_size = shape["num_attention_heads"] * shape["head_dim"]
    key_size = shape["num_key_value_heads"] * shape["head_dim"]

    bytes_read = max(requests.output_lengths) * (weights.in_layers + weights.output) * VALUE_BYTES
    flops = 0.0
    for prompt, output in zip(requests.prompt_lengths, requests.output_lengths, strict=True):
        computed = prompt + output - 1  # the last token is only sampled
        keys_seen = computed * (computed + 1) // 2
        keys_seen_decoding = keys_seen - prompt * (prompt + 1) // 2
        bytes_read += keys_seen_decoding * num_layers * 2 * key_size * VALUE_BYTES
        flops += 2 * (computed * weights.in_layers + output * weights.output)
        flops += 4 * keys_seen * num_layers * query_size
    return Work(bytes_read, flops)
