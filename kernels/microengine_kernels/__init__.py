"""The ops behind microengine: torch references, C++ kernels for CPUs, Triton kernels for CUDA."""

import torch

from . import cuda
from .cpu.backend import CpuBackend
from .cpu.native import CpuKernels, available_instruction_sets
from .interface import Backend, Batch, PagedAttention
from .reference.backend import ReferenceBackend
from .settings import Norm

__all__ = [
    "Backend",
    "Batch",
    "CpuKernels",
    "Norm",
    "PagedAttention",
    "available_instruction_sets",
    "select_backend",
]


def select_backend(
    device: torch.device, cpu_kernels: CpuKernels | None, exact: bool = True, triton: bool = True
) -> Backend:
    """Returns the fastest backend for weights on `device`.

    On a CUDA GPU, `exact=False` takes the vendor's matmul in place of ours, and
    `triton=False` takes the references.
    """
    if triton and cuda.runs_triton(device):
        from .cuda.backend import TritonBackend

        return TritonBackend(device, exact)
    if device.type == "cpu" and cpu_kernels is not None:
        return CpuBackend(cpu_kernels)
    return ReferenceBackend(device)
