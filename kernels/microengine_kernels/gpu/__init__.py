"""The Triton kernels. Their modules import Triton, so import them only where `runs_triton` holds."""

import contextlib
import functools
import importlib.util

import torch


@functools.cache
def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are. Its interpreter takes CPU tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
