"""Sizes the KV pool."""

import torch

from ..config import EngineConfig
from ..errors import InvalidInputError
from .host import available_memory

_POOL_SHARE = 0.5  # of free memory; the rest is for activations and for other programs
_ASSUMED_FREE_BYTES = 1 << 30  # on a device that cannot report its memory


def format_bytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        return available_memory()
    try:
        return torch.accelerator.get_memory_info(device)[0]
    except (RuntimeError, ValueError):
        return None


def check_weights_fit(size: int, device: torch.device) -> None:
    free = _free_bytes(device)
    if free is not None and size > free:
        raise InvalidInputError(
            f"the model's weights take {format_bytes(size)}, but {device} has {format_bytes(free)} free", "model"
        )


def count_kv_blocks(config: EngineConfig, device: torch.device, block_bytes: int, max_model_len: int) -> int:
    """Call it once the weights are loaded."""
    free = _free_bytes(device)
    if config.num_kv_blocks is not None:
        if free is not None and config.num_kv_blocks * block_bytes > free:
            raise InvalidInputError(
                f"num_kv_blocks={config.num_kv_blocks} takes {format_bytes(config.num_kv_blocks * block_bytes)}, but "
                f"{device} has {format_bytes(free)} free: at most {free // block_bytes} fit",
                "num_kv_blocks",
            )
        return config.num_kv_blocks
    affordable = int(_POOL_SHARE * (_ASSUMED_FREE_BYTES if free is None else free)) // block_bytes
    if affordable < 1:
        raise InvalidInputError(f"{device} has no memory left for a KV block of {format_bytes(block_bytes)}")
    # One more block for each sequence is what the scheduler keeps spare.
    useful = config.max_num_seqs * (-(-max_model_len // config.block_size) + 1)
    return min(affordable, useful, (2**31 - 1) // config.block_size)  # slots are int32
