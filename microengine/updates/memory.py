"""Gives the memory of some tensors back to the system, and takes it again."""

import ctypes
import mmap
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, UntypedStorage


class HostLoan:
    """Frees the pages of tensors on the host. Their addresses hold, so taking them back is free."""

    def __init__(self, dropped: Iterable[Tensor]) -> None:
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        for tensor in dropped:
            # The pages at its ends may hold other things too.
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
            if end > start:
                madvise(start, end - start, mmap.MADV_DONTNEED)

    def take_back(self) -> None:
        pass


class DeviceLoan:
    """Frees the storage of tensors on a card. They come back at other addresses."""

    def __init__(self, dropped: Collection[Tensor], saved: Collection[Tensor] = ()) -> None:
        """The values of the `saved` wait on the host."""
        self._copies = {
            storage: _bytes_of(storage).to("cpu", copy=True) for storage in _storages(saved)
        }
        self._sizes = {storage: storage.nbytes() for storage in _storages([*dropped, *saved])}
        for storage in self._sizes:
            storage.resize_(0)

    def take_back(self) -> None:
        """It can be tried again if the card has no room yet."""
        for storage, size in self._sizes.items():
            if storage.nbytes() != size:
                storage.resize_(size)
                _bytes_of(storage).zero_()  # graphs are recorded before dropped weights return
        for storage, copy in self._copies.items():
            _bytes_of(storage).copy_(copy)


Loan = HostLoan | DeviceLoan


def lend(device: torch.device, dropped: Collection[Tensor], saved: Collection[Tensor] = ()) -> Loan:
    """The values of the `dropped` are lost. On the host, the `saved` simply stay."""
    return HostLoan(dropped) if device.type == "cpu" else DeviceLoan(dropped, saved)


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors}


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
