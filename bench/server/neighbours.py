"""Shows what costly calls do to a server's other clients, one at a time or in a soak."""

import argparse
import contextlib
import http.client
import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from bench.server.costly_calls import Call, call, ids, media_calls, text_calls
from bench.server.http_load import Server, read_metrics, running_server
from microengine.config import DEFAULT_MODEL

MEDIA_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KV_BLOCKS = 1024
STAY_SECONDS = 8  # after which a costly call's client leaves
MAX_GAP_SECONDS = 1
MAX_GROWTH_MB = 500
ORDINARY_JOBS = 24
ORDINARY_CLIENTS = 3
SOAK_PERIODS = 5
FLAT_MB = 50
SOAK_QUEUE = 8192  # so that four calls of 1,024 choices are all served beside the ordinary ones


@contextlib.contextmanager
def posted(server: Server, path: str, body: bytes, timeout: float) -> Iterator[Any]:
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)
    with contextlib.closing(connection):
        connection.request("POST", path, body)
        with connection.getresponse() as response:
            yield response


def visit(server: Server, path: str, body: bytes, stay: float) -> str:
    """Sends a body, and leaves if its reply has not ended in `stay` seconds."""
    started = time.monotonic()
    with contextlib.suppress(TimeoutError), posted(server, path, body, stay) as response:
        while response.read1(1 << 20):
            if time.monotonic() - started > stay:
                return "left"
        return f"{response.status} in {time.monotonic() - started:.1f} s"
    return "left"


def send(server: Server, costly: Call, stay: float) -> list[str]:
    with ThreadPoolExecutor(len(costly.bodies)) as pool:
        return list(pool.map(lambda body: visit(server, costly.path, body, stay), costly.bodies))


def megabytes(server: Server) -> float:
    return float(server.process.memory_info().rss / 1e6)


def fill_kv_pool(server: Server) -> None:
    """The pool takes memory only as it is first written, which is not a call's own cost."""
    prompts = [ids(63, seed) for seed in range(KV_BLOCKS // 4)]
    send(server, call(prompt=prompts, max_tokens=1), stay=600)
    send(server, call(prompt="Hello", guided_regex="a"), stay=600)


class Watch:
    """Reads a plain stream, and the server's memory, while it is open."""

    def __init__(self, server: Server) -> None:
        self.longest_gap = 0.0
        self.peak_mb = 0.0
        self._server = server
        self._is_streaming = threading.Event()
        self._is_over = threading.Event()
        self._threads = [threading.Thread(target=each) for each in (self._stream, self._weigh)]

    def __enter__(self) -> "Watch":
        for thread in self._threads:
            thread.start()
        self._is_streaming.wait()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def _stream(self) -> None:
        # With logprobs, even a token that is only part of a character is an event.
        plain = call(prompt="Once", max_tokens=4000, ignore_eos=True, stream=True, logprobs=0)
        with posted(self._server, plain.path, plain.bodies[0], timeout=600) as response:
            response.readline()
            self._is_streaming.set()
            latest = time.monotonic()
            while not self._is_over.is_set() and response.readline():
                self.longest_gap = max(self.longest_gap, time.monotonic() - latest)
                latest = time.monotonic()

    def _weigh(self) -> None:
        while not self._is_over.wait(0.02):
            self.peak_mb = max(self.peak_mb, megabytes(self._server))


def each(server: Server, calls: dict[str, Call]) -> bool:
    """Prints a row for each call, and returns whether all kept within the limits."""
    newcomer = call(prompt="Hello there", max_tokens=1)
    at_rest = megabytes(server)
    is_sound = True
    print("| Call | Outcome | Longest gap | A newcomer's first token | Growth |")
    for name, costly in calls.items():
        with Watch(server) as watch, ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send, server, costly, STAY_SECONDS)
            with contextlib.suppress(TimeoutError):
                sending.result(STAY_SECONDS / 2)
            started = time.monotonic()
            send(server, newcomer, stay=600)
            first_token = time.monotonic() - started
            outcome = max(sending.result())
            time.sleep(1)  # for what goes on after its client has left
        growth = watch.peak_mb - at_rest
        is_sound &= watch.longest_gap < MAX_GAP_SECONDS and growth < MAX_GROWTH_MB
        figures = f"{watch.longest_gap:.2f} s | {first_token:.2f} s | {growth:.0f} MB"
        print(f"| {name} | {outcome} | {figures} |", flush=True)
    return is_sound


def ordinary_reply(server: Server, seed: int) -> object:
    form = {"guided_regex": "[a-z ]{30}"} if seed % 4 == 0 else {"repetition_penalty": 1.1}
    job = call(prompt=ids(10 + 3 * seed, seed), seed=seed, max_tokens=12, logprobs=2, **form)
    with posted(server, job.path, job.bodies[0], timeout=600) as response:
        return json.load(response).get("choices")


def soak(server: Server, calls: dict[str, Call], seconds: float) -> bool:
    """Mixes costly calls, whose clients leave at random, with seeded ordinary ones."""
    alone = [ordinary_reply(server, seed) for seed in range(ORDINARY_JOBS)]
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + seconds

    def ordinary_client(rng: random.Random) -> None:
        while time.monotonic() < deadline:
            seed = rng.randrange(ORDINARY_JOBS)
            is_equal = alone[seed] is not None and ordinary_reply(server, seed) == alone[seed]
            outcomes["equal" if is_equal else "DIFFERENT"] += 1

    def costly_client(rng: random.Random) -> None:
        order: list[Call] = []
        while time.monotonic() < deadline:
            order = order or rng.sample(list(calls.values()), len(calls))
            for outcome in send(server, order.pop(), rng.uniform(0.2, STAY_SECONDS)):
                outcomes[outcome.split()[0]] += 1

    floors = []  # what the server comes back down to
    with ThreadPoolExecutor(ORDINARY_CLIENTS + 1) as pool:
        clients = [ordinary_client] * ORDINARY_CLIENTS + [costly_client]
        running = [pool.submit(client, random.Random(at)) for at, client in enumerate(clients)]
        for _ in range(SOAK_PERIODS):
            readings = []
            for _ in range(100):
                time.sleep(seconds / SOAK_PERIODS / 100)
                readings.append(megabytes(server))
            floors.append(round(min(readings)))
    for client in running:
        client.result()

    time.sleep(3)  # for the server to notice the last clients that left
    metrics = read_metrics(server.url)
    print(f"{dict(outcomes)}\nleast MB in each period: {floors}\n{metrics}")
    is_flat = floors[-1] - floors[1] < FLAT_MB
    is_sound = outcomes.keys() <= {"equal", "left", "200", "400"}
    return is_sound and is_flat and metrics["vllm:kv_cache_usage_perc"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["text", "media", "soak"])
    parser.add_argument("--only", default="", help="keep the calls whose names hold this")
    parser.add_argument("--seconds", type=float, default=600, help="of the soak")
    arguments = parser.parse_args()

    has_media = arguments.part == "media"
    calls = media_calls() if has_media else text_calls()
    calls = {name: costly for name, costly in calls.items() if arguments.only in name}
    model = MEDIA_MODEL if has_media else DEFAULT_MODEL
    flags = ["--num-kv-blocks", str(KV_BLOCKS)]
    if arguments.part == "soak":
        flags += ["--max-queued-requests", str(SOAK_QUEUE)]
    with running_server(model, *flags) as server:
        fill_kv_pool(server)
        if arguments.part == "soak":
            is_sound = soak(server, calls, arguments.seconds)
        else:
            is_sound = each(server, calls)
    if not is_sound:
        sys.exit("a limit was passed")


if __name__ == "__main__":
    main()
