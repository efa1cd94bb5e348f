"""Lets each kernel start while the one before it finishes (programmatic dependent launch).

A chained kernel may begin before its inputs are written. So each of its programs must call
`wait_for_inputs` before it reads or writes any tensor other than weights, and before it returns.
"""

import functools
import os
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Compute capabilities.
INTERPRETER = 0  # which also stands for the GPUs of other makers
AMPERE = 80  # the first on which Triton uses the tensor cores
HOPPER = 90  # the first that can chain

ALIGNMENT = 16  # bytes; a prefetch needs it, and Triton compiles another kernel without it
_MAX_REGISTERS = 255  # of a thread

# Chained launches and the persistent matmul could have races that no short check excludes.
EXPERIMENTAL = os.environ.get("MICROENGINE_EXPERIMENTAL_CUDA") == "1"


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr) -> None:
    """Waits until the kernel before has finished, and then lets the next one start."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(
    rows: tl.tensor, part_bytes: tl.tensor, PARTS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """Asks for the first `PARTS * part_bytes` bytes of each row to be brought into the L2 cache.

    `rows` is a column of pointers. They and `part_bytes` are multiples of 16 bytes. A kernel that
    is not chained has no wait to fill, so there this does nothing.
    """
    if CHAINED:
        starts = rows.to(tl.pointer_type(tl.int8)) + tl.arange(0, PARTS)[None, :] * part_bytes
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
            constraints="=r,l,r",
            args=[starts, part_bytes],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if it is not contiguous or starts at an odd address.

    A pointer's alignment decides how Triton deals a row to the threads, and so the order of a sum.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def compute_capability() -> int:
    """Returns that of the current GPU, such as 90. Triton's interpreter has 0."""
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    return _capability_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _capability_of(device_index: int) -> int:
    """`device_index` must be the current device. It is only the key of the cache."""
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def launch_options(all_registers: bool = False) -> dict[str, Any]:
    """Returns the keywords that every kernel of the model is launched with on the current GPU.

    Fusion is off, or the compiler could round differently for different tiles. A kernel writes
    `tl.fma` where it wants one. Without `all_registers`, ptxas may spill to fit more programs.
    """
    capability = compute_capability()
    chained = EXPERIMENTAL and capability >= HOPPER
    options: dict[str, Any] = {"CHAINED": chained, "enable_fp_fusion": False}
    # Triton's other backends refuse these two.
    if chained:
        options["launch_pdl"] = True
    if all_registers and capability != INTERPRETER:
        options["maxnreg"] = _MAX_REGISTERS
    return options
