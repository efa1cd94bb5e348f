"""Sampling ops. Each call picks its implementation from the logits: C++, Triton or the torch reference."""

from typing import Any

import torch
from torch import Tensor

from . import cuda
from .cpu.native import CpuKernels, address
from .reference import sampling as sampling_reference
from .rows import SamplingRows


def has_kernel(device: torch.device, kernels: CpuKernels | None) -> bool:
    return cuda.runs_triton(device) or (device.type == "cpu" and kernels is not None)


def sample(logits: Tensor, rows: SamplingRows, kernels: CpuKernels | None) -> Tensor:
    """An int32 token for each row, or NO_TOKEN where it holds NaN or +inf or allows nothing. Leaves `logits` alone."""
    if cuda.runs_triton(logits.device):
        from .cuda import sampler

        return sampler.sample(logits, rows)
    if kernels is None or not logits.is_cpu:
        return sampling_reference.sample(logits, rows)
    logits, view = _for_cpp(logits, kernels)
    tokens = torch.empty(logits.shape[0], dtype=torch.int32, device="cpu")
    kernels.module.sample(
        kernels.pool, view, *[address(part, torch.int32) for part in rows[:4]], tokens.data_ptr()
    )
    return tokens


def logprobs(
    logits: Tensor, tokens: Tensor, count: int, kernels: CpuKernels | None
) -> tuple[Tensor, Tensor]:
    """Log-probabilities `[rows, 1 + count]` of each row's token and then of its best tokens, and those tokens' ids."""
    count = min(count, logits.shape[1])
    if kernels is None or not logits.is_cpu:
        return sampling_reference.logprobs(logits, tokens, count)
    logits, view = _for_cpp(logits, kernels)
    values = torch.full((logits.shape[0], 1 + count), torch.nan, dtype=torch.float32, device="cpu")
    best = torch.zeros(logits.shape[0], count, dtype=torch.int32, device="cpu")
    kernels.module.logprobs(
        kernels.pool, view, address(tokens, torch.int32), count, values.data_ptr(), best.data_ptr()
    )
    return values, best


def _for_cpp(logits: Tensor, kernels: CpuKernels) -> tuple[Tensor, Any]:
    """The tensor to keep alive, and C++'s view of it."""
    if logits.stride(1) != 1 or logits.dtype not in kernels.dtypes:
        logits = logits.float().contiguous()
    view = kernels.module.Logits(
        logits.data_ptr(), kernels.dtypes[logits.dtype], *logits.shape, logits.stride(0)
    )
    return logits, view
