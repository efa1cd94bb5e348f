"""Finds and loads the compiled kernels that this CPU can run."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

# An object of a class that csrc/module.cpp binds. Each instruction set has classes of its own.
NativeObject = Any


def available_instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU runs, best first.

    The list is empty when the package was installed without its extension.
    """
    try:
        portable = import_module("microengine_kernels._portable")
    except ImportError:
        return []
    return list(portable.supported())


class CpuKernels:
    """Holds the C++ kernels for one instruction set, and the threads that run them."""

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        # Importing a module that the CPU cannot run would kill the process.
        if instruction_set not in available_instruction_sets():
            raise ValueError(f"the {instruction_set} kernels cannot run here")

        self.instruction_set = instruction_set
        self.module = import_module(f"microengine_kernels._{instruction_set}")
        self.pool: NativeObject = self.module.ThreadPool(num_threads)
        self.dtypes: dict[torch.dtype, NativeObject] = {
            getattr(torch, dtype.name): dtype for dtype in self.module.DType
        }


def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    """Returns the address at which C++ may read a tensor as an array of `dtype`, or 0 for None."""
    if tensor is None:
        return 0
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()):
        raise TypeError(
            f"expected a contiguous {dtype} tensor on the CPU, "
            f"got {tensor.dtype} on {tensor.device}"
        )
    return tensor.data_ptr()
