"""Starts the other ranks on this machine, and ends them all when one ends."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec

from ..config import EngineConfig


class Assignment(msgspec.Struct):
    """What a child process is told on its standard input."""

    config: EngineConfig
    rank: int
    port: int  # of the store, on loopback
    parent_pid: int


class RankProcesses:
    """The child processes of the first rank, each with a thread that waits for its end."""

    def __init__(self, config: EngineConfig, port: int) -> None:
        self.failure: str | None = None  # how the first one to end by itself ended
        self.failed = threading.Event()
        self._failure_callbacks: list[Callable[[], None]] = []
        self._stopping = threading.Lock()  # taken once, by whoever is first
        ranks = range(1, config.tensor_parallel_size)
        self._children = [_start(Assignment(config, rank, port, os.getpid())) for rank in ranks]
        for rank, child in zip(ranks, self._children, strict=True):
            threading.Thread(
                target=self._watch, args=(rank, child), name="microengine-rank", daemon=True
            ).start()

    def on_failure(self, callback: Callable[[], None]) -> None:
        """Has `callback` called if a rank ends by itself, once the rest have been stopped."""
        self._failure_callbacks.append(callback)

    def stop(self) -> None:
        self._stopping.acquire(blocking=False)
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()

    def _watch(self, rank: int, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout
        with child.stdout:
            last_words = child.stdout.read().decode(errors="replace")
        status = child.wait()
        if not self._stopping.acquire(blocking=False):
            return
        if status < 0:
            ending = f"was killed by signal {-status}"
        else:
            ending = f"failed: {last_words or f'status {status}'}"
        self.failure = f"tensor-parallel rank {rank} {ending}"
        self.failed.set()
        self.stop()
        for callback in self._failure_callbacks:
            callback()


def _start(assignment: Assignment) -> subprocess.Popen[bytes]:
    """Runs this package's `__main__`. multiprocessing would run the user's script again."""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __package__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": search_path},
        start_new_session=True,  # which keeps Ctrl-C from it
    )
    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin:  # its watcher reports an early death
        child.stdin.write(msgspec.msgpack.encode(assignment))
    return child
