"""Lets each kernel start while the one before it finishes (programmatic dependent launch).

A chained kernel may begin before its inputs are written. So each of its programs must call
`wait_for_inputs` before it reads or writes any tensor other than weights, and before it returns.
"""

import functools
from typing import TypedDict

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_HOPPER = 90  # the first compute capability that can chain


class LaunchOptions(TypedDict):
    """The keywords that every kernel of the model is launched with."""

    CHAINED: bool
    launch_pdl: bool
    enable_fp_fusion: bool


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr) -> None:
    """Waits until the kernel before has finished, and then lets the next one start."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


def compute_capability() -> int:
    """Returns that of the current card, such as 90. Triton's interpreter has 0."""
    if triton.knobs.runtime.interpret:
        return 0
    return _capability_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _capability_of(device_index: int) -> int:
    """`device_index` must be the current device. It is only the key of the cache."""
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def launch_options() -> LaunchOptions:
    """Returns the options for the current card.

    Fusion is off, or the compiler could round differently for different tiles. A kernel writes
    `tl.fma` where it wants one.
    """
    chained = compute_capability() >= _HOPPER
    return LaunchOptions(CHAINED=chained, launch_pdl=chained, enable_fp_fusion=False)
