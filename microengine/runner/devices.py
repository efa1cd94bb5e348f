"""Chooses the device and the CPU kernels."""

import logging

import torch

from microengine_kernels import CpuKernels, available_instruction_sets
from microengine_kernels.sampling import has_kernel

from ..config import EngineConfig
from ..errors import InvalidInputError, one_line

_log = logging.getLogger(__name__)


def resolve_device(name: str) -> torch.device:
    """The device as its tensors report it, index included."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the missing backend
        raise InvalidInputError(f"device={name!r} cannot be used: {one_line(error)}", "device") from error
    return probe.device


def offloads_sampler(config: EngineConfig, device: torch.device) -> bool:
    if device.type == "cpu" or config.sampler_device == "model":
        return False
    return config.sampler_device == "cpu" or not has_kernel(device, None)


def load_cpu_kernels(config: EngineConfig, device: torch.device, num_threads: int) -> CpuKernels | None:
    """None stands for the torch references."""
    name, used = config.cpu_kernels, device.type == "cpu" or offloads_sampler(config, device)
    if name == "reference" or (name == "auto" and not used):
        return None
    if not used:
        raise InvalidInputError(f"cpu_kernels={name!r} has no effect: model and sampler run on {device}", "cpu_kernels")
    available = available_instruction_sets()
    if name == "auto" and not available:
        _log.warning(
            "The C++ kernels are not installed, so the engine runs on the torch references: several times slower, "
            "and not exact to the bit. Install a C++17 compiler and reinstall microengine to get them."
        )
        return None
    if name != "auto" and name not in available:
        choices = ", ".join([*available, "reference"])
        raise InvalidInputError(f"cpu_kernels={name!r} cannot run here; this install has {choices}", "cpu_kernels")
    return CpuKernels(available[0] if name == "auto" else name, num_threads)
