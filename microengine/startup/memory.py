"""Measures free memory, and decides how much of it the caches may take."""

import bisect
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..config import EngineConfig
from ..errors import InvalidInputError
from .host import available_memory
from .pools import Pools, PoolSizes

_log = logging.getLogger(__name__)

_HOST_SHARE = 0.5  # of free memory; the rest is for activations and for other programs
_STATE_SHARE = 0.25  # of free memory, for recurrent state
_SNAPSHOT_SHARE = 0.125  # likewise, for the copies of it that the prefix cache keeps
_LEAST_USEFUL_SNAPSHOTS = 32
_DEFAULT_UTILIZATION = 0.9
_MARGIN = 0.02  # of a device's memory, left for fragmentation
# On a device that cannot report its memory.
_ASSUMED_KV_ROOM = 1 << 29
_ASSUMED_FREE = 1 << 32

LOWER_THE_LIMITS = (
    "lower max_num_batched_tokens, max_num_seqs or max_model_len, or set enforce_eager"
)


class DeviceMemory(NamedTuple):
    free: int  # what torch's allocator keeps is not free
    total: int


def format_bytes(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB"


def device_memory(device: torch.device) -> DeviceMemory | None:
    """Returns a device's memory, or None for the CPU and for a device that cannot tell."""
    if device.type == "cpu":
        return None
    try:
        return DeviceMemory(*torch.accelerator.get_memory_info(device))
    except (RuntimeError, ValueError):
        return None


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        return available_memory()
    memory = device_memory(device)
    return memory.free if memory else None


def release_unused_memory(device: torch.device) -> None:
    if device_memory(device) is not None:
        torch.accelerator.empty_cache()


def memory_at_start(config: EngineConfig, device: torch.device) -> DeviceMemory | None:
    """Returns the device's memory before the engine takes any."""
    release_unused_memory(device)
    memory = device_memory(device)
    if memory is None and config.gpu_memory_utilization:
        raise InvalidInputError(
            f"gpu_memory_utilization has no effect on {device}: size the pool with num_kv_blocks",
            "gpu_memory_utilization",
        )
    return memory


def peak_of(work: Callable[[], None], device: torch.device) -> int:
    """Returns the device memory that `work` needs while it runs, or 0 if the device cannot tell."""
    release_unused_memory(device)
    work()
    during = device_memory(device)
    release_unused_memory(device)
    after = device_memory(device)
    if during is None or after is None:
        return 0
    return after.free - during.free


def check_weights_fit(size: int, device: torch.device) -> None:
    free = free_bytes(device)
    if free is not None and size > free:
        raise InvalidInputError(
            f"the model's weights take {format_bytes(size)}, "
            f"but {device} has {format_bytes(free)} free",
            "model",
        )


def check_download(config: EngineConfig, device: torch.device, size: int, bits: int | None) -> None:
    """Refuses files before they are fetched. `bits` is that of a weight, if they are dense."""
    if bits and config.quantization:
        size = size * int(config.quantization.removeprefix("int")) // bits
    elif bits and config.dtype != "auto":
        size = size * torch.finfo(getattr(torch, config.dtype)).bits // bits
    check_weights_fit(size // (1 if device.type == "cpu" else config.tensor_parallel_size), device)


def count_state_slots(config: EngineConfig, device: torch.device, sequence_bytes: int) -> int:
    """Returns how many sequences may run at once, if each has this much recurrent state."""
    if sequence_bytes == 0:
        return config.max_num_seqs
    room = _STATE_SHARE * (free_bytes(device) or _ASSUMED_FREE)
    fitting = max(1, int(room) // sequence_bytes)
    if fitting >= config.max_num_seqs:
        return config.max_num_seqs
    _log.warning(
        "max_num_seqs is cut to %d, since each needs %s of recurrent state",
        fitting,
        format_bytes(sequence_bytes),
    )
    return fitting


def count_snapshots(device: torch.device, sequence_bytes: int, num_running: int) -> int:
    """Returns how many copies of a recurrent state the prefix cache may keep."""
    room = _SNAPSHOT_SHARE * (free_bytes(device) or _ASSUMED_FREE)
    useful = max(_LEAST_USEFUL_SNAPSHOTS, 2 * num_running)  # a prompt's and a reply's for each
    return min(useful, int(room) // sequence_bytes)


def size_pools(
    config: EngineConfig,
    device: torch.device,
    pools: Pools,
    at_start: DeviceMemory | None,
    kept_back: int = 0,
) -> PoolSizes:
    """Returns the numbers of blocks in the KV cache.

    Call it once the weights are loaded and, on a device, right after the largest step has run.
    """
    free = free_bytes(device)
    if free is not None:
        free -= kept_back
    if config.num_kv_blocks is not None:
        _check_blocks_fit(config.num_kv_blocks, pools, device, free)
        return pools.with_blocks(config.num_kv_blocks)

    least_bytes = pools.bytes_of(pools.with_blocks(1))
    if free is None:
        room = _ASSUMED_KV_ROOM
    elif at_start is None:
        room = int(_HOST_SHARE * free)
    else:
        room = _room_on_device(config, device, least_bytes, at_start, free)
    sizes = pools.within(room)
    if pools.longest_sequence(sizes) == 0:
        size = format_bytes(least_bytes)
        raise InvalidInputError(f"{device} has no memory left for a KV block of {size}")
    return sizes


def _check_blocks_fit(count: int, pools: Pools, device: torch.device, free: int | None) -> None:
    def bytes_of(num_blocks: int) -> int:
        return pools.bytes_of(pools.with_blocks(num_blocks))

    if free is not None and bytes_of(count) > free:
        fitting = bisect.bisect(range(1, min(count, free)), free, key=bytes_of)
        raise InvalidInputError(
            f"num_kv_blocks={count} takes {format_bytes(bytes_of(count))}, but {device} has "
            f"{format_bytes(free)} free: at most {fitting} fit",
            "num_kv_blocks",
        )


def _room_on_device(
    config: EngineConfig, device: torch.device, block_bytes: int, at_start: DeviceMemory, free: int
) -> int:
    utilization = config.gpu_memory_utilization or _DEFAULT_UTILIZATION
    allowed = int(utilization * at_start.total)
    used = at_start.free - free
    room = min(allowed - used, int(free - _MARGIN * at_start.total))
    if room < block_bytes:
        raise InvalidInputError(
            "no memory is left for the KV cache: weights, graphs and the largest step take "
            f"{format_bytes(used)}, gpu_memory_utilization={utilization} allows "
            f"{format_bytes(allowed)}, and {device} had {format_bytes(at_start.free)} free. "
            f"Raise it, or {LOWER_THE_LIMITS}",
            "gpu_memory_utilization",
        )
    return room
