"""Chooses the device and the CPU kernels."""

import logging
from typing import NamedTuple

import torch

from microengine_kernels import CpuKernels, available_instruction_sets, cuda
from microengine_kernels.sampling import has_kernel

from ..config import EngineConfig
from ..errors import InvalidInputError, one_line
from .host import usable_cores

_log = logging.getLogger(__name__)


class Placement(NamedTuple):
    device: torch.device
    offload: bool  # whether the sampler runs on the host, apart from the model
    num_threads: int
    cpu_kernels: CpuKernels | None  # None stands for the torch references


def place(config: EngineConfig) -> Placement:
    device, num_threads = resolve_device(config.device), config.num_threads or usable_cores()
    on_host = config.sampler_device == "cpu" or (
        config.sampler_device == "auto" and not has_kernel(device, None)
    )
    offload = on_host and device.type != "cpu"
    if device.type == "cpu" or offload:
        return Placement(
            device, offload, num_threads, load_cpu_kernels(config.cpu_kernels, num_threads)
        )
    if config.cpu_kernels != "auto":
        raise InvalidInputError(
            f"cpu_kernels={config.cpu_kernels!r} has no effect: model and sampler run on {device}",
            "cpu_kernels",
        )
    return Placement(device, False, num_threads, None)


def resolve_device(name: str) -> torch.device:
    """The device as its tensors report it, index included."""
    if name == "auto":
        name = "cuda" if cuda.has_cuda() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (
        RuntimeError,
        AssertionError,
        ImportError,
    ) as error:  # which one depends on the missing backend
        raise InvalidInputError(
            f"device={name!r} cannot be used: {one_line(error)}", "device"
        ) from error
    return probe.device


def load_cpu_kernels(name: str, num_threads: int) -> CpuKernels | None:
    if name == "reference":
        return None
    available = available_instruction_sets()
    if name == "auto" and not available:
        _log.warning(
            "The C++ kernels are not installed, so the engine runs on the torch references: several times slower, "
            "and not exact to the bit. Install a C++17 compiler and reinstall microengine to get them."
        )
        return None
    if name != "auto" and name not in available:
        choices = ", ".join([*available, "reference"])
        raise InvalidInputError(
            f"cpu_kernels={name!r} cannot run here; this install has {choices}", "cpu_kernels"
        )
    return CpuKernels(available[0] if name == "auto" else name, num_threads)
