"""Moves a step's small arrays between host and device, with one copy each way."""

import functools
from collections.abc import Mapping

import numpy
import torch
from torch import Tensor

HOST = torch.device("cpu")


@functools.cache
def can_pin(device: torch.device) -> bool:
    """Returns whether `device` copies from and to pinned memory while the host goes on."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return False
    try:
        return torch.empty(1, device=HOST, pin_memory=True).is_pinned()
    except RuntimeError:
        return False


def upload(arrays: Mapping[str, numpy.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Returns contiguous int32 or float32 arrays as tensors on `device`, under the same names.

    On the host the tensors share the arrays' memory. Elsewhere they all cross in one copy.
    """
    if device == HOST:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    flat = [array.reshape(-1).view(numpy.int32) for array in arrays.values()]
    words = torch.from_numpy(numpy.concatenate(flat))
    if can_pin(device):
        # torch reuses a pinned buffer, but only once the copy from it has finished.
        words = words.pin_memory().to(device, non_blocking=True)
    else:
        words = words.to(device)

    tensors = {}
    parts = words.split_with_sizes([array.size for array in flat])
    for (name, array), part in zip(arrays.items(), parts, strict=True):
        if array.dtype == numpy.float32:
            part = part.view(torch.float32)
        if array.ndim != 1:
            part = part.view(array.shape)
        tensors[name] = part
    return tensors


class Download:
    """Starts to copy tensors to the host, all in one copy.

    Those that are not on the host already must share one device, and one size of element.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)
        self._remote = {name: tensor for name, tensor in tensors.items() if not tensor.is_cpu}
        self._done = None
        if not self._remote:
            return
        parts = [tensor.flatten().view(torch.uint8) for tensor in self._remote.values()]
        content = torch.cat(parts) if len(parts) > 1 else parts[0]
        pinned = can_pin(content.device)
        self._bytes = torch.empty(content.shape, dtype=torch.uint8, device=HOST, pin_memory=pinned)
        self._bytes.copy_(content, non_blocking=pinned)
        if pinned:
            self._done = torch.accelerator.current_stream(content.device).record_event()

    def wait(self) -> dict[str, Tensor]:
        """Returns the tensors on the host, once the copy has ended."""
        if not self._remote:
            return self._tensors
        if self._done is not None:
            self._done.synchronize()
        parts = self._bytes.split_with_sizes([tensor.nbytes for tensor in self._remote.values()])
        for (name, remote), part in zip(self._remote.items(), parts, strict=True):
            self._tensors[name] = part.view(remote.dtype).view(remote.shape)
        return self._tensors
