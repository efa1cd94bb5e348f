"""Rank 0 schedules and samples. The others run the steps that it sends, since choices by a clock would diverge."""

import functools
import logging
import os
import socket
import sys

import msgspec
import torch

from microengine_kernels import cuda

from ..config import EngineConfig
from ..errors import InvalidInputError, ModelLoadError
from ..models.checkpoint import open_checkpoint
from ..worker.attention import AttentionState
from ..worker.batch_builder import Batch, Layout, place_batch
from ..worker.devices import resolve_device
from ..worker.host import usable_cores
from ..worker.runner import Runner
from ..worker.startup import Loaded, load
from .group import LOOPBACK, PATIENCE, Group, Member, distributed
from .sizes import check_divides
from .workers import Assignment, Workers


class Order(msgspec.Struct, array_like=True):
    """A `Layout`, for the model or for its MTP head."""

    runner: int
    state: AttentionState
    num_outputs: int
    parts: list[bytes]
    has_unseen: bool


def lead(config: EngineConfig) -> Loaded:
    """Loads the model on every rank. Under torchrun, only rank 0 returns."""
    follow_under_torchrun(config)
    _check(config)
    member, workers = (_torchrun_member(), None) if _under_torchrun() else _start_workers(config)
    group = None
    try:
        config = _for_rank(config, member)
        loaded = load(config, group := Group(member, torch.device(config.device), workers))
    except BaseException as error:
        if group:
            group.step_failed(error)
        elif workers:
            workers.stop()
        if workers and workers.failure and isinstance(error, RuntimeError):
            raise ModelLoadError(workers.failure, "tensor_parallel_size") from error
        raise
    for index, runner in enumerate(_split_runners(loaded)):
        runner.announce = functools.partial(_announce, group, index)
    return loaded


def follow_under_torchrun(config: EngineConfig) -> None:
    """On a rank other than 0, runs steps until the engine closes, and then exits."""
    if _under_torchrun() and os.environ["RANK"] != "0":
        _check(config)
        _follow(config, _torchrun_member())
        sys.exit(0)


def follow_as_worker(assignment: Assignment) -> None:
    config, rank = assignment.config, assignment.rank
    store = distributed.TCPStore(LOOPBACK, assignment.port, timeout=PATIENCE)
    store.add("ready", 1)
    _follow(
        config, Member(store, rank, config.tensor_parallel_size, rank, config.tensor_parallel_size)
    )


def _announce(group: Group, index: int, batch: Batch) -> None:
    state, num_outputs, parts, has_unseen = batch.layout
    group.share(
        msgspec.msgpack.encode(Order(index, state, num_outputs, [*map(bytes, parts)], has_unseen))
    )
    if has_unseen:
        group.take_from_first(batch.token_ids)


def _follow(config: EngineConfig, member: Member) -> None:
    logging.getLogger("microengine").setLevel(logging.ERROR)  # rank 0 says the same
    config = _for_rank(config, member)
    group = Group(member, torch.device(config.device))
    runners, decoder = _split_runners(load(config, group)), msgspec.msgpack.Decoder(Order)
    while message := group.share():
        order = decoder.decode(message)
        runner, layout = (
            runners[order.runner],
            Layout(order.state, order.num_outputs, order.parts, order.has_unseen),
        )
        batch = place_batch(layout, runner.placement.device, runner.model)
        if order.has_unseen:
            group.take_from_first(batch.token_ids)
        runner.forward(batch)
    group.close()


def _split_runners(loaded: Loaded) -> list[Runner]:
    return [
        runner
        for runner in (loaded.runner, loaded.draft_runner)
        if runner and runner.model.shard.size > 1
    ]


def _check(config: EngineConfig) -> None:
    size, device = config.tensor_parallel_size, resolve_device(config.device)
    local_size = int(os.environ["LOCAL_WORLD_SIZE"]) if _under_torchrun() else size
    if _under_torchrun() and size != int(os.environ["WORLD_SIZE"]):
        problem = f"torchrun started {os.environ['WORLD_SIZE']} ranks"
    elif device.type not in ("cpu", "cuda"):
        problem = f"it needs the CPU or CUDA, not {device.type}"
    elif device.type == "cuda" and device.index + local_size > cuda.card_count():
        problem = f"it needs {local_size} cards from {device} on, and this machine has {cuda.card_count()}"
    else:
        return check_divides(open_checkpoint(config.model, config.revision), size)
    raise InvalidInputError(
        f"tensor_parallel_size={size} cannot be used: {problem}", "tensor_parallel_size"
    )


def _for_rank(config: EngineConfig, member: Member) -> EngineConfig:
    device = resolve_device(config.device)
    return config.replace(
        device="cpu" if device.type == "cpu" else f"cuda:{device.index + member.local_rank}",
        num_threads=config.num_threads or max(1, usable_cores() // member.local_size),
    )


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _torchrun_member() -> Member:
    store, rank, size = next(distributed.rendezvous("env://", timeout=PATIENCE))
    # The store outlives an engine, and a restart.
    store = distributed.PrefixStore(
        f"microengine/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store
    )
    store = distributed.PrefixStore(str(store.add(f"engines/{rank}", 1)), store)
    return Member(
        store, rank, size, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    )


def _start_workers(config: EngineConfig) -> tuple[Member, Workers]:
    size, listener = config.tensor_parallel_size, socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]  # left to itself, the store would listen on every interface
    store = distributed.TCPStore(
        LOOPBACK, port, is_master=True, timeout=PATIENCE, master_listen_fd=listener.detach()
    )
    workers = Workers(config, port)
    try:
        while store.add("ready", 0) < size - 1:
            if workers.failed.wait(0.02):
                raise ModelLoadError(str(workers.failure), "tensor_parallel_size")
    except BaseException:
        workers.stop()
        raise
    return Member(store, 0, size, 0, size), workers
