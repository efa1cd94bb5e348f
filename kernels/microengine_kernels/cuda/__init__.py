"""Everything particular to CUDA. The submodules import Triton, so import them only where `runs_triton` holds."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable

import torch

Work = Callable[[], object]


def has_cuda() -> bool:
    return torch.cuda.is_available()


def card_count() -> int:
    return torch.cuda.device_count()


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


@functools.cache
def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are. Its interpreter takes CPU tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def graph_recorder(device: torch.device) -> Callable[[Work], Work] | None:
    """What records work on `device` and returns its replay. The recordings share memory, so replay one at a time."""
    if device.type != "cuda" or not runs_triton(device):
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(work: Work) -> Work:
        with launching_on(device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()  # compiling, and cuBLAS's set-up, cannot happen during a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
        return graph.replay

    return record
