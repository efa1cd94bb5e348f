"""Finds the compiled kernels that this CPU can run."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def available_instruction_sets() -> list[str]:
    """Best first. Empty when the package was installed without its extension."""
    try:
        return list(import_module("._portable", "microengine_kernels").supported())
    except ImportError:
        return []


class CpuKernels:
    """The C++ kernels for one instruction set, and the threads that run them."""

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        # Importing a module that the CPU cannot run would kill the process.
        if instruction_set not in available_instruction_sets():
            raise ValueError(f"the {instruction_set} kernels cannot run here")
        self.instruction_set = instruction_set
        self.module: Any = import_module(f"._{instruction_set}", "microengine_kernels")
        self.pool = self.module.ThreadPool(num_threads)
        self.dtypes = {getattr(torch, dtype.name): dtype for dtype in self.module.DType}


def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    """The address of a tensor that C++ may read as a plain array of `dtype`, or 0 for None."""
    if tensor is None:
        return 0
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()):
        raise TypeError(
            f"expected a contiguous {dtype} tensor on the CPU, got {tensor.dtype} on {tensor.device}"
        )
    return tensor.data_ptr()
