"""Calls the C++ sampling ops. microengine_kernels/sampling.py describes their results."""

import torch
from torch import Tensor

from ..rows import SamplingRows
from .native import CpuKernels, NativeObject, address


def sample(logits: Tensor, rows: SamplingRows, kernels: CpuKernels) -> Tensor:
    """Samples a token for each row of `logits`."""
    return _sample(logits, rows, kernels)


def sample_and_process(
    logits: Tensor, rows: SamplingRows, kernels: CpuKernels
) -> tuple[Tensor, Tensor]:
    """Returns a token for each row of `logits`, and the processed logits."""
    processed = torch.empty(logits.shape, dtype=torch.float32, device="cpu")
    return _sample(logits, rows, kernels, processed=processed.data_ptr()), processed


def _sample(logits: Tensor, rows: SamplingRows, kernels: CpuKernels, **outputs: int) -> Tensor:
    """Samples the tokens. `outputs` are the addresses of what else the kernel is to write."""
    logits = _readable(logits, kernels)
    tokens = torch.empty(logits.shape[0], dtype=torch.int32, device="cpu")
    kernels.module.sample(
        pool=kernels.pool,
        logits=_native_logits(logits, kernels),
        settings=address(rows.settings, torch.int32),
        entries=address(rows.entries, torch.int32),
        recent=address(rows.recent, torch.int32),
        masks=address(rows.masks, torch.int32),
        tokens=tokens.data_ptr(),
        **outputs,
    )
    return tokens


def logprobs(
    logits: Tensor, tokens: Tensor, count: int, kernels: CpuKernels
) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities of each row's token and `count` best tokens, and their ids."""
    logits = _readable(logits, kernels)
    num_rows = logits.shape[0]

    # The kernel skips a row with no token or with broken logits, which keeps these values.
    values = torch.full((num_rows, 1 + count), torch.nan, dtype=torch.float32, device="cpu")
    best_ids = torch.zeros(num_rows, count, dtype=torch.int32, device="cpu")
    kernels.module.logprobs(
        pool=kernels.pool,
        logits=_native_logits(logits, kernels),
        tokens=address(tokens, torch.int32),
        count=count,
        values=values.data_ptr(),
        best_ids=best_ids.data_ptr(),
    )
    return values, best_ids


def _readable(logits: Tensor, kernels: CpuKernels) -> Tensor:
    """Returns the logits themselves if C++ can read them, and else a float32 copy."""
    if logits.stride(1) == 1 and logits.dtype in kernels.dtypes:
        return logits
    return logits.float().contiguous()


def _native_logits(logits: Tensor, kernels: CpuKernels) -> NativeObject:
    """Returns the C++ view of the logits, which is valid while the tensor lives."""
    num_rows, vocab_size = logits.shape
    return kernels.module.Logits(
        data=logits.data_ptr(),
        dtype=kernels.dtypes[logits.dtype],
        num_rows=num_rows,
        vocab_size=vocab_size,
        stride=logits.stride(0),
    )
