"""Has Triton compile each launch for a GPU that need not be there, and run nothing."""

from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from microengine_kernels import cuda


class _NoCard:
    def __init__(self, target: GPUTarget) -> None:
        self._target = target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self._target


def compile_for(architecture: str, on_kernel: Callable[[Any], None]) -> None:
    """`architecture` is such as 90 or gfx942. `on_kernel` is given what each launch compiled."""
    launch = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, warmup: bool, **options: Any) -> None:
        on_kernel(launch(function, *args, warmup=True, **options))

    is_amd = architecture.startswith("gfx")
    target = (
        GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture), 32)
    )
    triton.runtime.driver.set_active(_NoCard(target))
    triton.JITFunction.run = compile_only
    vars(cuda)["runs_triton"] = lambda device: True
