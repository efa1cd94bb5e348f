"""`microengine doctor`: shows whether the engine works on this machine."""

import platform
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from ..config import (
    CpuKernelsOption,
    DeviceOption,
    EngineConfig,
    GpuKernelsOption,
    SamplerDeviceOption,
)
from ..options import Options

if TYPE_CHECKING:
    from ..core.worker.runner import Placement

_PACKAGES = ("microengine", "torch", "transformers", "triton")


class DoctorOptions(Options, frozen=True, kw_only=True):
    """The engine options that decide which kernels run."""

    device: DeviceOption = "auto"
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"], Meta(description="of the weights to try")
    ] = "bfloat16"
    cpu_kernels: CpuKernelsOption = "auto"
    gpu_kernels: GpuKernelsOption = "auto"
    sampler_device: SamplerDeviceOption = "auto"


def doctor(values: dict[str, Any]) -> int:
    """Show what was found and chosen, and check that the kernels are right and exact."""
    from ..startup.devices import place

    options = DoctorOptions(**values)
    _print_installation()

    placement = place(EngineConfig(**values))
    _print_device(placement)
    _print_kernels(placement)

    healthy = _check_ops(placement, options.dtype)
    return 0 if healthy else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _print_installation() -> None:
    from microengine_kernels import available_instruction_sets, cuda

    system = f"{platform.system()} {platform.machine()}"
    packages = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    print(f"Python {platform.python_version()} on {system}, {packages}")

    instruction_sets = ", ".join(available_instruction_sets())
    print(f"C++ kernels: {instruction_sets or 'not installed'}")
    print(f"CUDA: {'present' if cuda.has_cuda() else 'absent'}")


def _print_device(placement: "Placement") -> None:
    from microengine_kernels import cuda

    from ..startup.memory import format_bytes, free_bytes

    device = placement.device
    name = str(device)
    if device.type == "cuda":
        name += f" ({cuda.card_name(device)})"

    free = free_bytes(device)
    memory = "unknown memory" if free is None else format_bytes(free)
    print(f"device: {name}, {memory} free")


def _print_kernels(placement: "Placement") -> None:
    import torch

    from microengine_kernels import select_backend

    model_backend = select_backend(placement.device, placement.cpu_kernels, triton=placement.triton)
    print(f"model: {model_backend.name} kernels, with {placement.num_threads} CPU threads")

    sampler_device = placement.device
    if placement.offload:
        sampler_device = torch.device("cpu")
    sampler_backend = select_backend(sampler_device, placement.cpu_kernels, triton=placement.triton)
    print(f"sampler: {sampler_backend.name} kernels on {sampler_device}")


def _check_ops(placement: "Placement", dtype: str) -> bool:
    """Prints each finding, and returns whether all are right."""
    import torch

    from ..diagnostics.doctor import findings

    healthy = True
    for finding in findings(placement, getattr(torch, dtype)):
        healthy &= finding.is_right
        verdict = "ok" if finding.is_right else "WRONG"
        print(f"{verdict:7}{finding.subject:40}{finding.detail}", flush=True)
    return healthy
