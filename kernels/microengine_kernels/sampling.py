"""The sampling ops. Each call picks C++, Triton or the torch reference from the logits' device.

Without `triton`, a GPU runs the reference.
"""

import torch
from torch import Tensor

from . import cuda
from .cpu import sampling as cpu_sampling
from .cpu.native import CpuKernels
from .reference import sampling as reference_sampling
from .rows import NUM_SETTINGS, SamplingRows


def has_kernel(device: torch.device, kernels: CpuKernels | None) -> bool:
    """Tells whether `sample` has something faster than the torch reference on this device."""
    return cuda.runs_triton(device) or (device.type == "cpu" and kernels is not None)


def sample(
    logits: Tensor, rows: SamplingRows, kernels: CpuKernels | None, triton: bool = True
) -> Tensor:
    """Samples an int32 token for each row of `logits`, which it does not change.

    A row that holds NaN or +inf, or that allows no token, gets NO_TOKEN. Negative ids among a
    row's recent tokens are ignored.
    """
    _check_rows(logits, rows.settings.numel() // NUM_SETTINGS)
    if triton and cuda.runs_triton(logits.device):
        from .cuda import sampler

        return sampler.sample(logits, rows)
    if kernels is not None and logits.is_cpu:
        return cpu_sampling.sample(logits, rows, kernels)
    return reference_sampling.sample(logits, rows)


def sample_and_process(
    logits: Tensor, rows: SamplingRows, kernels: CpuKernels | None, triton: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the tokens of `sample`, and float32 logits whose softmax they were sampled from.

    These processed logits are -inf for a token that could not be sampled. A greedy row gets its
    masks, biases and penalties, but no temperature or filter. A row with no token is undefined.
    """
    _check_rows(logits, rows.settings.numel() // NUM_SETTINGS)
    if triton and cuda.runs_triton(logits.device):
        from .cuda import sampling_processed

        return sampling_processed.sample_and_process(logits, rows)
    if kernels is not None and logits.is_cpu:
        return cpu_sampling.sample_and_process(logits, rows, kernels)
    return reference_sampling.sample_and_process(logits, rows)


def logprobs(
    logits: Tensor, tokens: Tensor, count: int, kernels: CpuKernels | None, triton: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities of each row's token and best tokens, and the best tokens' ids.

    The first is `[rows, 1 + count]`, with the row's own token in column 0. The second is
    `[rows, count]`.
    """
    _check_rows(logits, tokens.numel())
    count = min(count, logits.shape[1])
    if triton and cuda.runs_triton(logits.device):
        from .cuda import logprobs as cuda_logprobs

        return cuda_logprobs.logprobs(logits, tokens, count)
    if kernels is not None and logits.is_cpu:
        return cpu_sampling.logprobs(logits, tokens, count, kernels)
    return reference_sampling.logprobs(logits, tokens, count)


def _check_rows(logits: Tensor, num_rows: int) -> None:
    """The kernels read their inputs by row of logits, so an extra row would read past them."""
    if logits.shape[0] != num_rows:
        raise ValueError(f"the logits have {logits.shape[0]} rows, but the inputs have {num_rows}")
