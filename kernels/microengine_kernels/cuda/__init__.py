"""Everything that is particular to CUDA.

The submodules import Triton, so import them only where `runs_triton` holds.
"""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable

import torch

_log = logging.getLogger("microengine")

# A function that is called for what it launches on the device.
Work = Callable[[], object]

# What the host stands in with, where Triton's interpreter takes the place of a GPU.
_HOST_MULTIPROCESSORS = 2
_HOST_L2_CACHE_BYTES = 1


def has_cuda() -> bool:
    return torch.cuda.is_available()


def card_count() -> int:
    return torch.cuda.device_count()


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


@functools.cache
def multiprocessor_count(device: torch.device) -> int:
    if device.type != "cuda":
        return _HOST_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def l2_cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _HOST_L2_CACHE_BYTES
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Returns whether tensors on `device` take the Triton kernels."""
    if device.type != "cuda":
        return False
    try:
        importlib.import_module(".backend", __name__)
    except ImportError as error:
        _log.warning("Triton cannot be used, so every op runs on its reference: %s", error)
        return False
    return True


def lacks_tensor_cores(device: torch.device) -> bool:
    """Returns whether `device` is an NVIDIA card before sm_80, on which Triton uses none."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) < (8, 0)


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which Triton kernels are launched on `device`.

    Triton launches on the current device, wherever its arguments are.
    """
    if device.type != "cuda":  # Triton's interpreter takes CPU tensors
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def graph_recorder(device: torch.device) -> Callable[[Work], Work] | None:
    """Returns a function that records work as a CUDA graph, or None if `device` has no graphs.

    That function returns the graph's replay. The graphs share memory, so replay one at a time.
    """
    if device.type != "cuda" or not runs_triton(device):
        return None
    return _GraphRecorder(device).record


class _GraphRecorder:
    """Captures CUDA graphs on a stream of its own, into one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def record(self, work: Work) -> Work:
        with launching_on(self._device):
            # Compiling, and cuBLAS's set-up, cannot happen during a capture, so run once before.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()

            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay
