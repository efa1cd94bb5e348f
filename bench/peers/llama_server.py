"""Runs two jobs against `microengine serve` and llama.cpp's server, one server at a time.

`extraction` sends 50 records at once, with a schema. `agents` interleaves eight conversations of
ten turns, in a KV pool that holds two of them.
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from bench.support.prose import PROSE
from bench.support.records import PERSON, extraction_messages

RECORDS = 50
SESSIONS = 8
TURNS = 10
SYSTEM_CHARS = 2400
TURN_CHARS = 400
CONTEXT = 2304

Usage = dict[str, Any]


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
    ):
        try:
            while not is_healthy(client):
                assert server.poll() is None, f"{command} has ended"
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def is_healthy(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def chat(client: httpx.Client, messages: list[Any], **fields: Any) -> tuple[str, Usage]:
    body = {"messages": messages, "temperature": 0, **fields}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]


def extraction(client: httpx.Client, repeat: int) -> list[Usage]:
    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}

    def extract(index: int) -> Usage:
        return chat(client, extraction_messages(index), response_format=schema, max_tokens=128)[1]

    with ThreadPoolExecutor(RECORDS) as pool:
        return list(pool.map(extract, range(repeat * RECORDS, (repeat + 1) * RECORDS)))


def agents(client: httpx.Client, repeat: int) -> list[Usage]:
    def text(place: int, length: int) -> str:
        start = (place * 997 + repeat) % (len(PROSE) - length)
        return f"{repeat}.{place}: {PROSE[start : start + length]}"

    histories = [
        [{"role": "system", "content": text(index, SYSTEM_CHARS)}] for index in range(SESSIONS)
    ]
    usages = []
    for turn in range(TURNS):
        for index, history in enumerate(histories):
            history.append(
                {"role": "user", "content": text((1 + turn) * SESSIONS + index, TURN_CHARS)}
            )
            content, usage = chat(client, history, max_tokens=16, ignore_eos=True)
            history.append({"role": "assistant", "content": content})
            usages.append(usage)
    return usages


def servers(job: str, file: str, llama_server: str, folder: str) -> dict[str, list[str]]:
    ours = [sys.executable, "-m", "microengine", "serve", file, "--max-model-len", str(CONTEXT)]
    threads = str(len(os.sched_getaffinity(0)))
    theirs = [llama_server, "-m", file, "-t", threads, "-fa", "on"]
    if job == "extraction":
        by_slots = {
            f"llama.cpp, {slots} slots": [*theirs, "-np", str(slots), "-c", str(256 * slots)]
            for slots in (8, 16, RECORDS)
        }
        return {"microengine": [*ours, "--max-step-ms", "0"], **by_slots}
    ours += ["--num-kv-blocks", str(2 * CONTEXT // 16)]
    theirs += ["-np", "2", "-c", str(2 * CONTEXT)]
    return {
        "microengine": [*ours, "--prefix-cache-dir", folder],
        "microengine, no disk": ours,
        "llama.cpp, with its 8 GiB of prompts in memory": theirs,
    }


def main() -> None:
    jobs: dict[str, Callable[[httpx.Client, int], list[Usage]]] = {
        "extraction": extraction,
        "agents": agents,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("file", help="a GGUF file")
    parser.add_argument("llama_server", help="the path of llama.cpp's program")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        for name, command in servers(
            arguments.job, arguments.file, arguments.llama_server, folder
        ).items():
            seconds = []
            with serving(command) as client:
                for repeat in range(arguments.repeats):
                    started = time.perf_counter()
                    usages = jobs[arguments.job](client, repeat)
                    seconds.append(time.perf_counter() - started)
            computed = sum(
                each["prompt_tokens"] - each["prompt_tokens_details"]["cached_tokens"]
                for each in usages
            )
            last_prompts = sum(each["prompt_tokens"] for each in usages[-SESSIONS:])
            written = sum(each["completion_tokens"] for each in usages)
            spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
            print(
                f"{name}: {statistics.median(seconds):.1f} s ({spread}); "
                f"it computed {computed} prompt tokens and wrote {written}; "
                f"the last {SESSIONS} prompts have {last_prompts}",
                flush=True,
            )


if __name__ == "__main__":
    main()
