"""Sizes the KV pool."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..config import EngineConfig
from ..errors import InvalidInputError
from .host import available_memory

_HOST_SHARE = 0.5  # of free memory; the rest is for activations and for other programs
_DEFAULT_UTILIZATION = 0.9
_MARGIN = 0.02  # of a device's memory, left for fragmentation
_ASSUMED_ROOM = 1 << 29  # on a device that cannot report its memory

LOWER_THE_LIMITS = (
    "lower max_num_batched_tokens, max_num_seqs or max_model_len, or set enforce_eager"
)


class DeviceMemory(NamedTuple):
    free: int
    total: int


def format_bytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def device_memory(device: torch.device) -> DeviceMemory | None:
    """None for the CPU, and for a device that cannot tell. What torch's allocator keeps is not free."""
    try:
        return (
            None
            if device.type == "cpu"
            else DeviceMemory(*torch.accelerator.get_memory_info(device))
        )
    except (RuntimeError, ValueError):
        return None


def release_unused_memory(device: torch.device) -> None:
    if device_memory(device) is not None:
        torch.accelerator.empty_cache()


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        return available_memory()
    return memory.free if (memory := device_memory(device)) else None


def peak_of(work: Callable[[], None], device: torch.device) -> int:
    """The device memory that `work` needs while it runs, or 0 if the device cannot tell."""
    release_unused_memory(device)
    work()
    during = device_memory(device)
    release_unused_memory(device)
    after = device_memory(device)
    return after.free - during.free if during and after else 0


def check_weights_fit(size: int, device: torch.device) -> None:
    free = free_bytes(device)
    if free is not None and size > free:
        raise InvalidInputError(
            f"the model's weights take {format_bytes(size)}, but {device} has {format_bytes(free)} free",
            "model",
        )


def count_kv_blocks(
    config: EngineConfig,
    device: torch.device,
    block_bytes: int,
    context: int,
    at_start: DeviceMemory | None,
    kept_back: int = 0,
) -> int:
    """Call it once the weights are loaded and, on a device, right after the worst step has run."""
    free = free_bytes(device)
    free = None if free is None else free - kept_back
    if config.num_kv_blocks is not None:
        if free is not None and config.num_kv_blocks * block_bytes > free:
            raise InvalidInputError(
                f"num_kv_blocks={config.num_kv_blocks} takes {format_bytes(config.num_kv_blocks * block_bytes)}, but "
                f"{device} has {format_bytes(free)} free: at most {free // block_bytes} fit",
                "num_kv_blocks",
            )
        return config.num_kv_blocks

    if at_start is None or free is None:
        room = _ASSUMED_ROOM if free is None else _HOST_SHARE * free
        if room < block_bytes:
            raise InvalidInputError(
                f"{device} has no memory left for a KV block of {format_bytes(block_bytes)}"
            )
    else:
        utilization, used = (
            config.gpu_memory_utilization or _DEFAULT_UTILIZATION,
            at_start.free - free,
        )
        room = min(utilization * at_start.total - used, free - _MARGIN * at_start.total)
        if room < block_bytes:
            raise InvalidInputError(
                f"no memory is left for the KV cache: weights, graphs and the largest step take {format_bytes(used)}, "
                f"gpu_memory_utilization={utilization} allows {format_bytes(int(utilization * at_start.total))}, and "
                f"{device} had {format_bytes(at_start.free)} free. Raise it, or {LOWER_THE_LIMITS}",
                "gpu_memory_utilization",
            )
    # One more block for each sequence is what the scheduler keeps spare.
    useful = config.max_num_seqs * (-(-context // config.block_size) + 1)
    return min(
        int(room) // block_bytes, useful, (2**31 - 1) // config.block_size - 1
    )  # slots are int32
