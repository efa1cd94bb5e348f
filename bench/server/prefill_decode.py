"""Compares a prefill server and a decode server with two ordinary replicas, on one core each.

Some clients keep a stream each going, and long prompts arrive at a steady rate. A call goes to the
ordinary replica that holds fewer.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx2
import numpy as np

from bench.server.http_load import Server, read_metrics, running_server
from microengine.bench.client import Client, Json, Timing

LONG_PROMPT = 2048
LONG_PROMPTS_REPLY = 16
SHORT_PROMPT = 32
STREAM_LENGTHS = range(96, 160)
TOKEN_IDS = range(1000, 30000)
MAX_GAP_RATIO = 0.5
MAX_TRANSFER_SHARE = 0.1

Send = Callable[[Json], Timing]


class Figures(NamedTuple):
    p99_gap_ms: float
    median_gap_ms: float
    stream_first_token_s: float
    long_first_token_s: float
    output_tokens_per_s: float
    prompt_tokens_per_s: float


@contextlib.contextmanager
def on_core(index: int, *flags: str) -> Iterator[Server]:
    """Runs a server whose threads all stay on one core. It inherits that from this thread."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[index]])
    with running_server("--num-threads", "1", "--speculation", "off", *flags) as server:
        os.sched_setaffinity(0, cores)
        yield server


def body(rng: random.Random, prompt_length: int, max_tokens: int) -> Json:
    prompt = rng.choices(TOKEN_IDS, k=prompt_length)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": 0}


def to_the_idler(replicas: list[Server]) -> Send:
    loads = Counter({replica.url: 0 for replica in replicas})
    lock = threading.Lock()

    def send(call: Json) -> Timing:
        with lock:
            url = min(loads, key=loads.__getitem__)
            loads[url] += 1
        timing = Client(url).stream("/completions", call, time.perf_counter())
        with lock:
            loads[url] -= 1
        return timing

    return send


def in_two_legs(producer: Server, consumer: Server) -> Send:
    def send(call: Json) -> Timing:
        due = time.perf_counter()
        first_leg = call | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        reply = httpx2.post(
            f"{producer.url}/completions", json=first_leg, timeout=None, trust_env=False
        )
        offered = reply.raise_for_status().json()["kv_transfer_params"]
        second_leg = call | {"kv_transfer_params": offered}
        return Client(consumer.url).stream("/completions", second_leg, due)

    return send


def run_mix(send: Send, arguments: argparse.Namespace) -> Figures:
    started = time.perf_counter()
    end = started + arguments.long_prompts * arguments.interval

    def keep_streaming(seed: int) -> list[Timing]:
        rng = random.Random(f"stream {seed}")
        timings = []
        while time.perf_counter() < end:
            timings.append(send(body(rng, SHORT_PROMPT, rng.choice(STREAM_LENGTHS))))
        return timings

    def send_long(index: int) -> Timing:
        time.sleep(index * arguments.interval)
        return send(body(random.Random(index), LONG_PROMPT, LONG_PROMPTS_REPLY))

    with ThreadPoolExecutor(arguments.streams + arguments.long_prompts) as pool:
        streaming = pool.map(keep_streaming, range(arguments.streams))
        longs = list(pool.map(send_long, range(arguments.long_prompts)))
        streams = list(itertools.chain.from_iterable(streaming))
    seconds = time.perf_counter() - started

    if errors := [timing.error for timing in streams + longs if timing.error]:
        sys.exit(f"a call failed: {errors[0]}")
    gaps_ms = 1000 * np.concatenate([np.diff(timing.chunk_times) for timing in streams])
    return Figures(
        p99_gap_ms=float(np.percentile(gaps_ms, 99)),
        median_gap_ms=float(np.median(gaps_ms)),
        stream_first_token_s=statistics.median(timing.chunk_times[0] for timing in streams),
        long_first_token_s=statistics.median(timing.chunk_times[0] for timing in longs),
        output_tokens_per_s=sum(timing.tokens for timing in streams + longs) / seconds,
        prompt_tokens_per_s=(len(streams) * SHORT_PROMPT + len(longs) * LONG_PROMPT) / seconds,
    )


def time_prefill(server: Server) -> float:
    """Returns the seconds that an idle server takes for a long prompt. It also warms it up."""
    call = body(random.Random("alone"), LONG_PROMPT, max_tokens=1)
    return Client(server.url).stream("/completions", call, time.perf_counter()).chunk_times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--long-prompts", type=int, default=8)
    parser.add_argument("--interval", type=float, default=12, help="seconds between long prompts")
    parser.add_argument("--producer-budget", type=int, default=128, help="tokens in its steps")
    arguments = parser.parse_args()

    with on_core(0) as first, on_core(1) as second:
        for replica in (first, second):
            time_prefill(replica)
        ordinary = run_mix(to_the_idler([first, second]), arguments)

    budget = ["--max-num-batched-tokens", str(arguments.producer_budget)]
    with on_core(0, "--kv-role", "kv_producer", *budget) as producer:
        peer = producer.url.removesuffix("/v1")
        with on_core(1, "--kv-role", "kv_consumer", "--kv-peers", peer) as consumer:
            prefill_seconds = min(map(time_prefill, (producer, consumer)))
            apart = run_mix(in_two_legs(producer, consumer), arguments)
            metrics = read_metrics(consumer.url)

    print(f"{'':22} {'replicas':>9} {'apart':>9} {'ratio':>6}")
    for name, theirs, ours in zip(Figures._fields, ordinary, apart, strict=True):
        print(f"{name:22} {theirs:9.2f} {ours:9.2f} {ours / theirs:6.2f}")

    # The long prompts are charged with the short ones' transfers too.
    transfer_seconds = metrics["microengine:kv_transfer_seconds_total"] / arguments.long_prompts
    megabytes = metrics["microengine:kv_transfer_bytes_total"] / arguments.long_prompts / 1e6
    share = transfer_seconds / prefill_seconds
    fallbacks = metrics["microengine:kv_transfer_fallbacks_total"]
    print(
        f"a long prompt: {megabytes:.0f} MB in {transfer_seconds:.2f} s, which is {share:.1%} "
        f"of its prefill's {prefill_seconds:.1f} s; {fallbacks:.0f} transfers failed"
    )
    is_smooth = apart.p99_gap_ms <= MAX_GAP_RATIO * ordinary.p99_gap_ms
    if fallbacks or not is_smooth or share >= MAX_TRANSFER_SHARE:
        sys.exit("a target was missed")


if __name__ == "__main__":
    main()
