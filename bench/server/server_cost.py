"""Measures the server's CPU time for each streamed token, with a model that does nothing.

A real `microengine serve` answers 256 streams on loopback. Its CPU time is that of all its threads,
user and system, so it includes the host's share of each step. The model is that of `host_step.py`.

A server that falls behind puts several tokens in one write, which makes each look cheap. So the
steps are paced, and the tokens for each write are reported too: raise `--step-ms` until they are
near 1. With `--baseline`, another checkout runs this same script in turn with this one.
"""

import argparse
import contextlib
import itertools
import json
import re
import selectors
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
from torch import Tensor

from bench.cpu import host_step
from bench.support import checkouts
from microengine import EngineConfig
from microengine.api.internals import Internals
from microengine.cli.main import main as run_command

STREAMS = host_step.SEQUENCES
TOKENS = 512  # in each stream
WARM_UP_TOKENS = 16
PROMPT_WORDS = 64
GPU_STEP_MS = 10.0  # about the pace of `gpu-batch` on Qwen3-0.6B's shape
DISTINCT_STEPS = 1000
READ_BYTES = 1 << 20
SILENCE_SECONDS = 60
# On loopback a write pays for waking its reader, which a remote client would not ask of it. So the
# client rests between its rounds of reads.
CLIENT_REST_SECONDS = 0.001

WORD = re.compile(rb" [A-Za-z]+")
LAST_CHUNK = b"\r\n0\r\n\r\n"
ROUTES = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}


class PacedSampler:
    """Stands in for the sampling kernel and for the wait on a GPU. Each token is one whole word."""

    def __init__(self, tokenizer: Any, step_seconds: float) -> None:
        tokens = range(tokenizer.num_tokens)
        words = [token for token in tokens if WORD.fullmatch(tokenizer.token_bytes(token))]
        ids = torch.tensor(words, dtype=torch.int32)
        ranks = [host_step.random_tokens(STREAMS) % len(ids) for _ in range(DISTINCT_STEPS)]
        self._draws = itertools.cycle([ids[each] for each in ranks])
        self._step_seconds = step_seconds
        self._ready_at = 0.0

    def __call__(self, logits: Tensor, *_: object) -> Tensor:
        # A GPU works while the host does, so only what is left of the step is waited for.
        now = time.perf_counter()
        self._ready_at = max(now, self._ready_at + self._step_seconds)
        if self._ready_at > now:
            time.sleep(self._ready_at - now)
        return next(self._draws)[: logits.shape[0]]


def serve_idle_model(step_ms: float) -> None:
    """Runs `microengine serve` on a free port, with steps that overlap as they do on a GPU."""
    start = Internals.__init__

    def start_idle(internals: Internals, config: EngineConfig) -> None:
        with host_step.idle_model():
            start(internals, config)
        internals.core.overlaps = True
        sampler = PacedSampler(internals.inputs.tokenizer, step_ms / 1000)
        mock.patch("microengine_kernels.sampling.sample", sampler).start()

    options = host_step.ENGINE_OPTIONS
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with mock.patch.object(Internals, "__init__", start_idle):
        sys.exit(run_command(["serve", "--port=0", *flags]))


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system


@contextlib.contextmanager
def running_server(step_ms: float) -> Iterator[Server]:
    command = [sys.executable, "-m", "bench.server.server_cost", "--serve", f"--step-ms={step_ms}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        port = read_port(process.stderr)
        reader = threading.Thread(target=show_unusual_lines, args=[process.stderr])
        reader.start()
        try:
            yield Server(port=port, process=psutil.Process(process.pid))
        finally:
            process.terminate()
            reader.join()


def read_port(log: Iterable[str]) -> int:
    lines = []
    for line in log:
        announcement = re.match(r"serving on .*:(\d+)/v1", line)
        if announcement:
            return int(announcement[1])
        lines.append(line)
    raise RuntimeError("the server did not start:\n" + "".join(lines))


def show_unusual_lines(log: Iterable[str]) -> None:
    sys.stderr.writelines(line for line in log if " POST " not in line)


class Stream:
    """One streamed request. What arrives is only stored, so that the client takes little CPU."""

    def __init__(self, port: int, route: str, number: int, tokens: int) -> None:
        body: dict[str, Any] = {
            "stream": True,
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0.6,
        }
        prompt = str(number) + " word" * PROMPT_WORDS
        if route == "chat":
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        content = json.dumps(body)
        head = f"POST {ROUTES[route]} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"

        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.sendall((head + content).encode())
        self.read_at: list[float] = []
        self._received = bytearray()

    def read(self, buffer: memoryview) -> bool:
        """Stores what has arrived, and returns whether the reply is over."""
        size = self.socket.recv_into(buffer)
        self.read_at.append(time.perf_counter())
        self._received += buffer[:size]
        return size == 0 or self._received.endswith(LAST_CHUNK)

    def writes(self) -> list[bytes]:
        """Returns the server's writes that hold tokens. HTTP frames each as a chunk."""
        _, _, body = bytes(self._received).partition(b"\r\n\r\n")
        chunks = body.split(b"\r\n")[1::2]
        return [chunk for chunk in chunks if chunk.startswith(b"data: {")]


def run_streams(server: Server, route: str, tokens: int) -> list[Stream]:
    streams = [Stream(server.port, route, number, tokens) for number in range(STREAMS)]
    buffer = memoryview(bytearray(READ_BYTES))
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream.socket, selectors.EVENT_READ, stream)
        while selector.get_map():
            ready = selector.select(SILENCE_SECONDS)
            if not ready:
                raise TimeoutError("the server has gone silent")
            for key, _ in ready:
                if key.data.read(buffer):
                    selector.unregister(key.fileobj)
                    key.data.socket.close()
            time.sleep(CLIENT_REST_SECONDS)
    return streams


def check_text(stream: Stream) -> None:
    """Raises unless the stream holds a word for each token."""
    text = ""
    for line in b"".join(stream.writes()).splitlines():
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
            text += choice["delta"]["content"] if "delta" in choice else choice["text"]
    if len(text.split()) != TOKENS:
        raise RuntimeError(f"a stream held {len(text.split())} tokens of {TOKENS}")


def measure_route(server: Server, route: str) -> dict[str, float]:
    run_streams(server, route, WARM_UP_TOKENS)
    cpu_before = server.cpu_seconds()
    started = time.perf_counter()
    streams = run_streams(server, route, TOKENS)
    seconds = time.perf_counter() - started
    cpu_seconds = server.cpu_seconds() - cpu_before

    gaps = []
    for stream in streams:
        check_text(stream)
        gaps += [later - earlier for earlier, later in itertools.pairwise(stream.read_at)]
    tokens = STREAMS * TOKENS
    return {
        "us of CPU a token": 1e6 * cpu_seconds / tokens,
        "tokens/s": tokens / seconds,
        "tokens a write": tokens / sum(len(stream.writes()) for stream in streams),
        "median gap in ms": 1e3 * statistics.median(gaps),
        "99th percentile gap in ms": 1e3 * statistics.quantiles(gaps, n=100)[-1],
    }


def measure(step_ms: float) -> dict[str, float]:
    results = {}
    with running_server(step_ms) as server:
        for route in ROUTES:
            for name, value in measure_route(server, route).items():
                results[f"{route}, {name}"] = value
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checkouts.add_flags(parser)
    parser.add_argument("--step-ms", type=float, default=GPU_STEP_MS, help="a step's least time")
    parser.add_argument("--serve", action="store_true", help="only run the server, for a profiler")
    arguments = parser.parse_args()
    if arguments.serve:
        serve_idle_model(arguments.step_ms)
    elif arguments.baseline is None:
        json.dump(measure(arguments.step_ms), sys.stdout, indent=2)
    else:
        checkouts.compare(
            ["-m", "bench.server.server_cost", f"--step-ms={arguments.step_ms}"], arguments, unit=""
        )


if __name__ == "__main__":
    main()
