"""The ranks' collectives, on torch.distributed.

They use no default process group, so the user's own groups and other engines' are undisturbed.
"""

import functools
import os
import threading
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..models.collectives import Collectives
from ..weights.shard import Shard

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=10)
_FOREVER = timedelta(days=3650)  # for the next step of an idle engine, or another rank's loading
_ABORT_SECONDS = 10
# A smaller sum takes one exchange of all its terms, since it waits for latency and not for bytes.
SCATTER_BYTES = 256 << 10

distributed: Any = torch.distributed


class Member(NamedTuple):
    """One rank's place among the others."""

    store: Any  # where the ranks meet
    rank: int
    size: int
    local_rank: int  # among the ranks on this machine
    local_size: int


class Group(Collectives):
    """Connects this rank to the others: with gloo on the host, and with NCCL on GPUs."""

    def __init__(self, member: Member, device: torch.device, exact: bool) -> None:
        # A library's all-reduce orders a sum by its place in the batch, so scheduling would show.
        # A sum of two terms has only one result.
        self._sums_in_rank_order = exact and member.size > 2
        self.shard = Shard(member.rank, member.size)
        self.local_size = member.local_size
        self.graph_owners: weakref.WeakSet[Any] = weakref.WeakSet()  # of type `ForwardPass`
        self._backends = {
            "control": _gloo(member, "control", _FOREVER),
            "cpu": _gloo(member, "cpu", TIMEOUT),
        }
        if device.type == "cuda":
            self._backends["cuda"] = _nccl(member)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.shard.size, *x.shape))
        if x.numel():
            self._backends[x.device.type].allgather([parts], [x.contiguous()]).wait()
        return parts

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._sums_in_rank_order and x.nbytes >= SCATTER_BYTES:
            return self._scatter_and_gather(x)
        if self._sums_in_rank_order or x.is_cpu:
            return functools.reduce(torch.add, self.all_gather(x))
        x = x.contiguous()
        if x.numel():
            self._backends[x.device.type].allreduce([x]).wait()
        return x

    def minimum(self, number: int) -> int:
        value = torch.tensor([number], device="cpu")
        self._backends["control"].allreduce(value, distributed.ReduceOp.MIN).wait()
        return int(value)

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with the first rank's."""
        self._backends[x.device.type].broadcast(x, 0).wait()

    def broadcast_bytes(self, message: bytes = b"") -> bytes:
        """Returns the first rank's message, on every rank."""
        control = self._backends["control"]
        size = torch.tensor([len(message)], device="cpu")
        control.broadcast(size, 0).wait()
        content = bytearray(message or int(size))
        if content:
            control.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0).wait()
        return bytes(content)

    def abort(self) -> None:
        """Frees this rank from any collective on its GPU. NCCL would wait for a dead rank."""
        # It would also wait for every graph that holds one of its collectives.
        for owner in list(self.graph_owners):
            owner.graphs = None
        if nccl := self._backends.get("cuda"):
            aborting = threading.Thread(target=nccl.abort, name="microengine-abort", daemon=True)
            try:
                aborting.start()
            except RuntimeError:  # no thread can start while Python exits
                nccl.abort()
            else:
                aborting.join(_ABORT_SECONDS)

    def close(self) -> None:
        self.abort()
        self._backends.clear()

    def _scatter_and_gather(self, x: Tensor) -> Tensor:
        """Each rank adds up one part, in rank order. This moves as few bytes as an all-reduce."""
        size = self.shard.size
        parts = functional.pad(x.flatten(), (0, -x.numel() % size)).view(size, -1)
        terms = torch.empty_like(parts)
        options = distributed.AllToAllOptions()
        self._backends[x.device.type].alltoall_base(terms, parts, [], [], options).wait()
        sums = self.all_gather(functools.reduce(torch.add, terms))
        return torch.cat(sums)[: x.numel()].view(x.shape)


def _gloo(member: Member, name: str, timeout: timedelta) -> Any:
    gloo = distributed.ProcessGroupGloo
    store = distributed.PrefixStore(name, member.store)
    if member.local_size < member.size:
        return gloo(store, member.rank, member.size, timeout)
    # All the ranks are on this machine, so they listen only on loopback.
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=LOOPBACK)]
    options._timeout = timeout
    return gloo(store, member.rank, member.size, options)


def _nccl(member: Member) -> Any:
    if member.local_size == member.size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl = distributed.ProcessGroupNCCL
    store = distributed.PrefixStore("cuda", member.store)
    return nccl(store, member.rank, member.size, nccl.Options())
