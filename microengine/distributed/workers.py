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
    config: EngineConfig
    rank: int
    port: int  # of the store, on loopback
    parent: int


class Workers:
    def __init__(self, config: EngineConfig, port: int) -> None:
        self.failure: str | None = None
        self.failed = threading.Event()
        self.on_failure: Callable[[], object] = lambda: None
        self.processes: list[subprocess.Popen[bytes]] = []
        self._stopping = threading.Lock()  # taken once, by whoever is first
        # Not multiprocessing, which would run the user's script again. A session of its own keeps Ctrl-C from it.
        command = [sys.executable, "-P", "-m", __package__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(1, config.tensor_parallel_size):
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
            self.processes.append(process)
            assert process.stdin
            with (
                contextlib.suppress(BrokenPipeError),
                process.stdin,
            ):  # its watcher reports an early death
                process.stdin.write(
                    msgspec.msgpack.encode(Assignment(config, rank, port, os.getpid()))
                )
        for rank, process in enumerate(self.processes, 1):
            threading.Thread(
                target=self._watch, args=(rank, process), name="microengine-rank", daemon=True
            ).start()

    def stop(self) -> None:
        self._stopping.acquire(blocking=False)
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            last_words, status = process.stdout.read().decode(errors="replace"), process.wait()
        if self._stopping.acquire(blocking=False):
            ending = (
                f"was killed by signal {-status}"
                if status < 0
                else f"failed: {last_words or f'status {status}'}"
            )
            self.failure = f"tensor-parallel rank {rank} {ending}"
            self.failed.set()
            self.stop()
            self.on_failure()
