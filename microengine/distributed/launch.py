"""Brings up the ranks of a split model: as child processes, or as torchrun has placed them."""

import functools
import os
import socket
import sys
from typing import Any

import torch

from microengine_kernels import cuda

from ..config import EngineConfig
from ..errors import InvalidInputError, ModelLoadError
from ..models.checkpoint import open_checkpoint
from ..startup.devices import resolve_device
from ..startup.host import usable_cores
from ..startup.load import LoadedModel, start
from .group import LOOPBACK, TIMEOUT, Group, Member, distributed
from .processes import Assignment, RankProcesses
from .roles import Leader, follow
from .sizes import check_divides

_POLL_SECONDS = 0.02


def start_ranks(config: EngineConfig) -> LoadedModel:
    """Starts every rank, and returns the first. Under torchrun, the others never return."""
    follow_under_torchrun(config)
    _check(config)
    processes = None
    if _under_torchrun():
        member = _torchrun_member()
    else:
        member, processes = _spawn(config)

    leader = None
    try:
        config = _for_rank(config, member)
        leader = Leader(Group(member, torch.device(config.device), config.exact), processes)
        return start(config, leader)
    except BaseException as error:
        if leader:
            leader.step_failed(error)
        elif processes:
            processes.stop()
        if processes and processes.failure and isinstance(error, RuntimeError):
            raise ModelLoadError(processes.failure, "tensor_parallel_size") from error
        raise


def follow_under_torchrun(config: EngineConfig) -> None:
    """On a rank other than the first, runs steps until the engine closes, and then exits."""
    if _under_torchrun() and os.environ["RANK"] != "0":
        _check(config)
        _follow(config, _torchrun_member())
        sys.exit(0)


def follow_as_child(assignment: Assignment) -> None:
    """Runs a rank that `RankProcesses` has started."""
    store = distributed.TCPStore(LOOPBACK, assignment.port, timeout=TIMEOUT)
    store.add("ready", 1)
    _follow(assignment.config, _local_member(store, assignment.rank, assignment.config))


def _follow(config: EngineConfig, member: Member) -> None:
    config = _for_rank(config, member)
    follow(config, Group(member, torch.device(config.device), config.exact))


def _check(config: EngineConfig) -> None:
    """Refuses a number of ranks that the launcher, the devices or the model cannot have."""
    size = config.tensor_parallel_size
    device = resolve_device(config.device)
    local_size = int(os.environ["LOCAL_WORLD_SIZE"]) if _under_torchrun() else size
    problem = None
    if _under_torchrun() and size != int(os.environ["WORLD_SIZE"]):
        problem = f"torchrun started {os.environ['WORLD_SIZE']} ranks"
    elif device.type not in ("cpu", "cuda"):
        problem = f"it needs the CPU or CUDA, not {device.type}"
    elif device.type == "cuda" and device.index + local_size > cuda.card_count():
        problem = (
            f"it needs {local_size} cards from {device} on, "
            f"and this machine has {cuda.card_count()}"
        )
    if problem:
        message = f"tensor_parallel_size={size} cannot be used: {problem}"
        raise InvalidInputError(message, "tensor_parallel_size")
    check_divides(open_checkpoint(config.model, config.revision), size)


def _for_rank(config: EngineConfig, member: Member) -> EngineConfig:
    """Gives a rank its own GPU, or its share of the cores."""
    device = resolve_device(config.device)
    return config.replace(
        device="cpu" if device.type == "cpu" else f"cuda:{device.index + member.local_rank}",
        num_threads=config.num_threads or max(1, usable_cores() // member.local_size),
    )


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _torchrun_member() -> Member:
    rank = int(os.environ["RANK"])
    # The store outlives an engine and a restart, so each of those gets keys of its own.
    restart = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store = distributed.PrefixStore(f"microengine/{restart}", _torchrun_store())
    engine_number = store.add(f"engines/{rank}", 1)
    return Member(
        store=distributed.PrefixStore(str(engine_number), store),
        rank=rank,
        size=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
    )


@functools.cache
def _torchrun_store() -> Any:
    """Joins the store at MASTER_PORT. The first rank opens it, unless torchrun or the user has."""
    is_open = os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True" or distributed.is_initialized()
    if is_open or os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        store, _, _ = next(distributed.rendezvous("env://", timeout=TIMEOUT))
        return store
    port = int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        return _open_local_store(port)
    return distributed.TCPStore(LOOPBACK, port, timeout=TIMEOUT)


def _open_local_store(port: int) -> Any:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, port))
    _, port = listener.getsockname()
    return distributed.TCPStore(
        LOOPBACK, port, is_master=True, timeout=TIMEOUT, master_listen_fd=listener.detach()
    )


def _local_member(store: object, rank: int, config: EngineConfig) -> Member:
    size = config.tensor_parallel_size
    return Member(store, rank, size, local_rank=rank, local_size=size)


def _spawn(config: EngineConfig) -> tuple[Member, RankProcesses]:
    """Starts the other ranks on this machine, and waits until all have connected."""
    store = _open_local_store(port=0)
    processes = RankProcesses(config, store.port)
    try:
        while store.add("ready", 0) < config.tensor_parallel_size - 1:
            if processes.failed.wait(_POLL_SECONDS):
                raise ModelLoadError(str(processes.failure), "tensor_parallel_size")
    except BaseException:
        processes.stop()
        raise
    return _local_member(store, 0, config), processes
