"""`microengine doctor`."""

import platform
from importlib import metadata
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..config import CpuKernelsOption, DeviceOption, EngineConfig, Options, SamplerDeviceOption
from ..errors import one_line


class DoctorOptions(Options, frozen=True, kw_only=True):
    device: DeviceOption = "auto"
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"], Meta(description="of the weights to try")
    ] = "bfloat16"
    cpu_kernels: CpuKernelsOption = "auto"
    sampler_device: SamplerDeviceOption = "auto"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def doctor(values: dict[str, Any]) -> int:
    """Show what was found and chosen, and check each op against its reference."""
    import torch

    from microengine_kernels import available_instruction_sets, cuda, select_backend

    from ..worker.devices import place
    from ..worker.memory import format_bytes, free_bytes
    from ..worker.self_check import check_model_ops, check_sampler

    options = DoctorOptions(**values)
    packages = ", ".join(
        f"{name} {_version(name)}" for name in ("microengine", "torch", "transformers", "triton")
    )
    print(
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {packages}"
    )
    print(f"C++ kernels: {', '.join(available_instruction_sets()) or 'not installed'}")
    print(f"CUDA: {'present' if cuda.has_cuda() else 'absent'}")
    placement = place(EngineConfig(**values))
    device, kernels, free = placement.device, placement.cpu_kernels, free_bytes(placement.device)
    card = f" ({cuda.card_name(device)})" if device.type == "cuda" else ""
    print(
        f"device: {device}{card}, {'unknown memory' if free is None else format_bytes(free)} free"
    )
    print(
        f"model: {select_backend(device, kernels).name} kernels, with {placement.num_threads} CPU threads"
    )
    sampler_device = torch.device("cpu") if placement.offload else device
    print(f"sampler: {select_backend(sampler_device, kernels).name} kernels on {sampler_device}")

    healthy = True
    for check in (check_model_ops, check_sampler):
        try:
            for name, error, tolerance in check(placement, getattr(torch, options.dtype)):
                healthy &= error <= tolerance
                print(
                    f"{'ok' if error <= tolerance else 'WRONG':7}{name:29}error {error:.1e}, at most {tolerance:g}"
                )
        except Exception as failure:
            healthy = False
            print(f"FAILED {type(failure).__name__}: {one_line(failure)}")
    return 0 if healthy else 1
