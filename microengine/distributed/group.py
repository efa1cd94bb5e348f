"""The ranks' collectives. They use no default process group, so the user's own and other engines' are undisturbed."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..weights.shard import Shard
from .workers import Workers

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=10)
_FOREVER = timedelta(days=3650)  # for the next step of an idle engine, or another rank's loading

distributed: Any = torch.distributed


class Member(NamedTuple):
    store: Any
    rank: int
    size: int
    local_rank: int
    local_size: int


class Group(Shard):
    def __init__(
        self, member: Member, device: torch.device, workers: Workers | None = None
    ) -> None:
        """`workers` are the other ranks, if this one started them."""
        _, self.rank, self.size, self._local_rank, self.local_size = member
        self.workers, self._failure = workers, ""
        self._backends = {
            "orders": _gloo(member, "orders", _FOREVER),
            "cpu": _gloo(member, "cpu", PATIENCE),
        }
        if device.type == "cuda":
            self._backends["cuda"] = _nccl(member)
            if workers:  # NCCL would wait for a dead rank
                workers.on_failure = self._backends["cuda"].abort
        self._leave = weakref.finalize(
            self, _leave, self._backends, workers, dismiss=self.rank == 0
        )

    def gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        if x.numel():
            self._backends[x.device.type].allgather([parts], [x.contiguous()]).wait()
        return parts

    def total(self, x: Tensor) -> Tensor:
        if x.is_cpu:  # gloo's all-reduce orders a sum by its place in the batch, so scheduling would change it
            return functools.reduce(torch.add, self.gather(x))
        if x.numel():
            self._backends[x.device.type].allreduce([x := x.contiguous()]).wait()
        return x

    def take_from_first(self, x: Tensor) -> None:
        self._backends[x.device.type].broadcast(x, 0).wait()

    def least(self, number: int) -> int:
        value = torch.tensor([number], device="cpu")
        self._backends["orders"].allreduce(value, distributed.ReduceOp.MIN).wait()
        return int(value)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        turns = -self.least(-self.local_size)
        for _ in range(self._local_rank):
            self.least(0)
        yield
        for _ in range(self._local_rank, turns):
            self.least(0)

    def share(self, message: bytes = b"") -> bytes:
        """The first rank's message, on every rank. An empty one ends the others."""
        return _share(self._backends["orders"], message)

    @property
    def failure(self) -> str | None:
        return self._failure or (self.workers.failure if self.workers else None)

    def step_failed(self, error: BaseException) -> str:
        """The ranks may have stopped at different collectives, so this is the end of them."""
        if self.workers and isinstance(error, RuntimeError):
            self.workers.failed.wait(2)  # for a better reason than a broken connection
        self._failure = (
            self.failure
            or f"a tensor-parallel rank failed or was lost: {super().step_failed(error)}"
        )
        self._backends.pop("orders", None)
        self.close()
        return self._failure

    def close(self) -> None:
        self._leave()


def _gloo(member: Member, name: str, timeout: timedelta) -> Any:
    gloo, store = distributed.ProcessGroupGloo, distributed.PrefixStore(name, member.store)
    if member.local_size < member.size:
        return gloo(store, member.rank, member.size, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], timeout
    return gloo(store, member.rank, member.size, options)


def _nccl(member: Member) -> Any:
    if member.local_size == member.size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl = distributed.ProcessGroupNCCL
    return nccl(
        distributed.PrefixStore("cuda", member.store), member.rank, member.size, nccl.Options()
    )


def _share(backend: Any, message: bytes) -> bytes:
    size = torch.tensor([len(message)], device="cpu")
    backend.broadcast(size, 0).wait()
    if content := bytearray(message or int(size)):
        backend.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0).wait()
    return bytes(content)


def _leave(backends: dict[str, Any], workers: Workers | None, dismiss: bool) -> None:
    if workers:
        workers.stop()
    elif dismiss and "orders" in backends:
        with contextlib.suppress(RuntimeError):  # they have gone already
            _share(backends["orders"], b"")
    if "cuda" in backends:
        backends["cuda"].abort()
    backends.clear()
