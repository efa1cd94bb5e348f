"""Measures the job on its standard input over HTTP, for run.py, and reports seconds.

It starts the server through the command line, so it also runs on an older commit. The client only
stores what it receives until the clock has stopped, so that it is not itself the limit.
"""

import contextlib
import functools
import json
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from bench.gpu.job import Job, Requests, report

HOST = "127.0.0.1"
POLL_SECONDS = 0.1
READ_BYTES = 2**16
QUOTED_BYTES = 300
BUSY_CLIENT = 0.9  # of a core


@contextlib.contextmanager
def running_server(job: Job) -> Iterator[int]:
    """Runs `microengine serve`, and yields its port."""
    # Without -P, a baseline's Python would import the checkout in the current folder.
    command = [sys.executable, "-P", "-m", "microengine", "serve", job.folder]
    command += ["--host", HOST, "--port", "0", "--device", job.device]
    command += ["--speculation", job.engine_options["speculation"]]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log) as server,
    ):
        try:
            yield announced_port(server, Path(log.name))
        finally:
            server.terminate()


def announced_port(server: subprocess.Popen[bytes], log: Path) -> int:
    while server.poll() is None:
        announcement = re.search(r"serving on http://.*:(\d+)/", log.read_text())
        if announcement:
            return int(announcement[1])
        time.sleep(POLL_SECONDS)
    sys.exit(f"the server did not start:\n{log.read_text()}")


def encode_request(prompt: list[int], options: dict[str, object]) -> bytes:
    """Returns a streamed completion request, after which the server closes the connection."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"prompt": prompt, **options, **streaming})
    lines = [
        "POST /v1/completions HTTP/1.1",
        f"Host: {HOST}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Connection: close",
        "",
        body,
    ]
    return "\r\n".join(lines).encode()


def exchange(port: int, messages: list[bytes]) -> list[bytearray]:
    """Sends each message on a connection of its own, and reads all the replies to their ends."""
    replies = [bytearray() for _ in messages]
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
        for message, reply in zip(messages, replies, strict=True):
            connection = connections.enter_context(socket.create_connection((HOST, port)))
            connection.sendall(message)
            selector.register(connection, selectors.EVENT_READ, (connection, reply))

        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                data = connection.recv(READ_BYTES)
                reply += data
                if not data:
                    selector.unregister(connection)
    return replies


def streaming_seconds(port: int, vocab_size: int, requests: Requests, repeat: int) -> float:
    prompts = requests.prompts(vocab_size, repeat)
    messages = list(map(encode_request, prompts, requests.options()))

    started = time.perf_counter()
    cpu_started = time.process_time()
    replies = exchange(port, messages)
    cpu_seconds = time.process_time() - cpu_started
    seconds = time.perf_counter() - started

    for reply, length in zip(replies, requests.output_lengths, strict=True):
        counts = re.findall(rb'"completion_tokens": ?(\d+)', reply)
        if not counts or int(counts[-1]) != length:
            sys.exit(f"a reply is not {length} tokens long. It ends: {reply[-QUOTED_BYTES:]!r}")
    if cpu_seconds > BUSY_CLIENT * seconds:
        print(f"warning: the client took {cpu_seconds / seconds:.0%} of a core", file=sys.stderr)
    return seconds


def main() -> None:
    job = msgspec.json.decode(sys.stdin.read(), type=Job)
    with running_server(job) as port:
        run = functools.partial(streaming_seconds, port, job.vocab_size)
        for name, workload in job.workloads.items():
            report(name, workload.median_seconds(run))


if __name__ == "__main__":
    main()
