"""Chooses the device and the CPU kernels."""

import logging

import torch

from microengine_kernels import (
    Backend,
    CpuKernels,
    available_instruction_sets,
    cuda,
    select_backend,
)
from microengine_kernels.sampling import has_kernel

from ..config import EngineConfig
from ..core.worker.runner import Placement
from ..errors import InvalidInputError, one_line
from ..weights.precision import Precision
from .host import usable_cores

_log = logging.getLogger(__name__)


def place(config: EngineConfig) -> Placement:
    device = resolve_device(config.device)
    num_threads = config.num_threads or usable_cores()
    offload = _offloads_sampler(config, device)
    cpu_kernels = None
    if device.type == "cpu" or offload:
        cpu_kernels = load_cpu_kernels(config.cpu_kernels, num_threads)
    elif config.cpu_kernels != "auto":
        raise InvalidInputError(
            f"cpu_kernels={config.cpu_kernels!r} has no effect: model and sampler run on {device}",
            "cpu_kernels",
        )
    triton = config.gpu_kernels == "auto"
    if not (triton or device.type == "cuda" or cuda.runs_triton(device)):
        message = f"gpu_kernels={config.gpu_kernels!r} has no effect: the model runs on {device}"
        raise InvalidInputError(message, "gpu_kernels")
    return Placement(device, offload, num_threads, cpu_kernels, triton)


def choose_backend(placement: Placement, exact: bool) -> Backend:
    device = placement.device
    if not (exact or device.type == "cuda" or cuda.runs_triton(device)):
        message = f"exact=False has no effect on {device}: it chooses cuBLAS on a CUDA card"
        raise InvalidInputError(message, "exact")
    exact &= not cuda.lacks_tensor_cores(device)
    return select_backend(device, placement.cpu_kernels, exact, placement.triton)


def suit_precision(precision: Precision, config: EngineConfig, device: torch.device) -> Precision:
    """Returns the precision for this device. An old card has no bfloat16 arithmetic."""
    if not cuda.lacks_tensor_cores(device):
        return precision
    if config.dtype == "auto" and precision.dtype == torch.bfloat16:
        precision = precision._replace(dtype=torch.float16, as_stored=False)
    _log.warning(
        "Triton has no tensor cores for %s, so the engine takes cuBLAS and %s, and is not exact.",
        cuda.card_name(device),
        str(precision.dtype).removeprefix("torch."),
    )
    return precision


def resolve_device(name: str) -> torch.device:
    """Returns the device as its tensors report it, index included."""
    if name == "auto":
        name = "cuda" if cuda.has_cuda() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own
        message = f"device={name!r} cannot be used: {one_line(error)}"
        raise InvalidInputError(message, "device") from error
    return probe.device


def load_cpu_kernels(name: str, num_threads: int) -> CpuKernels | None:
    """Returns the C++ kernels that the `cpu_kernels` option names, or None for the references."""
    if name == "reference":
        return None
    available = available_instruction_sets()
    if name == "avx512_bf16" and "avx512_vnni" in available:  # such a CPU runs the same kernels
        name = "avx512_vnni"
    if name in available:
        return CpuKernels(name, num_threads)
    if name != "auto":
        choices = ", ".join([*available, "reference"])
        message = f"cpu_kernels={name!r} cannot run here; this install has {choices}"
        raise InvalidInputError(message, "cpu_kernels")
    if available:
        return CpuKernels(available[0], num_threads)
    _log.warning(
        "The C++ kernels are not installed, so the engine runs on the torch references: "
        "several times slower, and not exact to the bit. "
        "Install a C++17 compiler and reinstall microengine to get them."
    )
    return None


def _offloads_sampler(config: EngineConfig, device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    if config.sampler_device == "auto":
        return not has_kernel(device, None)
    return config.sampler_device == "cpu"
