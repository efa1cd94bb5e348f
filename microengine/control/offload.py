"""Gives the memory of some tensors back to the system, and takes it again."""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """On the host, a tensor keeps its address. On a GPU, it comes back at another."""

    def __init__(self) -> None:
        self._sizes: dict[UntypedStorage, int] = {}  # of those that have been freed
        self._copies: dict[UntypedStorage, Tensor] = {}

    def drop(self, tensors: Iterable[Tensor]) -> None:
        """Frees tensors whose values may be lost, even if they were saved before."""
        for tensor in tensors:
            if is_on_host(tensor):
                _free_pages(tensor)
            else:
                self._copies.pop(tensor.untyped_storage(), None)
                self._free(tensor.untyped_storage())

    def save(self, tensors: Iterable[Tensor]) -> None:
        """Moves the values to the host, unless they are there or have been dropped."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if not is_on_host(tensor) and storage not in self._sizes:
                self._copies[storage] = _bytes_of(storage).to("cpu", copy=True)
                self._free(storage)

    def restore(self) -> None:
        """It can be tried again if the GPU has no room yet."""
        for storage, size in self._sizes.items():
            if storage.nbytes() != size:
                storage.resize_(size)
                _bytes_of(storage).zero_()  # graphs are recorded before dropped weights return
        for storage, copy in self._copies.items():
            _bytes_of(storage).copy_(copy)

    def _free(self, storage: UntypedStorage) -> None:
        self._sizes.setdefault(storage, storage.nbytes())
        storage.resize_(0)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _free_pages(tensor: Tensor) -> None:
    # The pages at its ends may hold other things too.
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
