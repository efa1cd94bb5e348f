"""Moves a step's small tensors across the bus: one copy each way, and no wait before the result is needed."""

import functools
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

HOST = torch.device("cpu")

Words: TypeAlias = "array[int] | bytes"  # 32-bit values


@functools.cache
def can_pin(device: torch.device) -> bool:
    """Whether `device` copies from and to pinned memory while the host goes on."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return False
    try:
        return torch.empty(1, device=HOST, pin_memory=True).is_pinned()
    except RuntimeError:
        return False


def pack(parts: Sequence[Words]) -> tuple[Tensor, list[int]]:
    """The parts end to end as int32 on the host, and their lengths."""
    sizes = [len(part) // 4 if isinstance(part, bytes) else len(part) for part in parts]
    if not any(sizes):  # torch cannot wrap an empty buffer
        return torch.empty(0, dtype=torch.int32, device=HOST), sizes
    return torch.frombuffer(bytearray().join(parts), dtype=torch.int32), sizes


def upload(packed: Tensor, device: torch.device) -> Tensor:
    if device == HOST:
        return packed
    # torch reuses a pinned buffer, but only once the copy from it has finished.
    return (
        packed.pin_memory().to(device, non_blocking=True) if can_pin(device) else packed.to(device)
    )


def send(parts: Sequence[Words], device: torch.device) -> Sequence[Tensor]:
    packed, sizes = pack(parts)
    return upload(packed, device).split_with_sizes(sizes)


def fill_unseen(token_ids: Tensor, unseen: Tensor | None) -> None:
    """Replaces each `-1 - row` by the id that this row of the step before drew, without the host seeing it."""
    if unseen is not None and token_ids.shape[0]:
        drawn = unseen.index_select(0, (-1 - token_ids).clamp_(min=0)).clamp_(
            min=0
        )  # a failed row drew -1
        token_ids.copy_(torch.where(token_ids < 0, drawn, token_ids))


class Download:
    """Starts copying tensors of 32-bit values to the host. Those that are not there already share one device."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._remote = [tensor for tensor in tensors if not tensor.is_cpu]
        self._done = None
        if self._remote:
            words = torch.cat([tensor.flatten().view(torch.int32) for tensor in self._remote])
            pinned = can_pin(words.device)
            self._words = torch.empty(
                words.shape, dtype=torch.int32, device=HOST, pin_memory=pinned
            )
            self._words.copy_(words, non_blocking=pinned)
            if pinned:
                self._done = torch.accelerator.current_stream(words.device).record_event()

    def wait(self) -> list[Tensor]:
        if not self._remote:
            return self._tensors
        if self._done is not None:
            self._done.synchronize()
        parts = iter(self._words.split_with_sizes([tensor.numel() for tensor in self._remote]))
        return [t if t.is_cpu else next(parts).view(t.dtype).view(t.shape) for t in self._tensors]
