"""A load generator for any OpenAI endpoint."""

import itertools
import math
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal, NamedTuple

import httpx2
from msgspec import Meta

from ..errors import InvalidInputError, one_line
from ..options import Options
from ..server.options import API_KEY_VARIABLE
from .client import Client, Json, Timing

# These are so common that each is about one token in any vocabulary.
_WORDS = (
    "time",
    "year",
    "people",
    "way",
    "day",
    "thing",
    "world",
    "life",
    "hand",
    "part",
    "place",
    "work",
    "water",
)
_ROUTES = {"completions": "/completions", "chat": "/chat/completions"}
_PERCENTILES = (50, 90, 99)


class LoadOptions(Options, frozen=True, kw_only=True):
    """What load to send and where, and how to report it."""

    base_url: Annotated[
        str,
        Meta(pattern="^https?://.", description="the endpoint"),
    ] = "http://127.0.0.1:8000/v1"
    model: Annotated[
        str | None,
        Meta(description="the name to ask for (default: the first that it lists)"),
    ] = None
    api_key: Annotated[
        str | None,
        Meta(description=f"the key to send, or ${API_KEY_VARIABLE}"),
    ] = None
    endpoint: Annotated[
        Literal["completions", "chat"],
        Meta(description="the route to call"),
    ] = "completions"
    num_prompts: Annotated[int, Meta(ge=1, description="how many requests to send")] = 100
    request_rate: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Poisson arrivals a second (default: all at once)"),
    ] = None
    max_concurrency: Annotated[int, Meta(ge=1, le=4096, description="the most open requests")] = 256
    input_len: Annotated[int, Meta(ge=1, description="words in a prompt, each about a token")] = 128
    output_len: Annotated[int, Meta(ge=1, description="max_tokens")] = 128
    ignore_eos: Annotated[
        bool,
        Meta(description="send this extra field, which some endpoints refuse"),
    ] = True
    seed: Annotated[
        int | None,
        Meta(description="fixes prompts and arrivals, so a repeat meets a warm cache"),
    ] = None
    json: Annotated[bool, Meta(description="print the results as JSON")] = False
    plot: Annotated[
        str | None,
        Meta(description="an image file for the latency distributions"),
    ] = None


class LoadReport(NamedTuple):
    """What a run of load measured. Speed and latency count only the requests that completed."""

    completed: int
    errors: list[str]  # one for each request that failed
    seconds: float
    tokens_per_second: float
    latencies_ms: dict[str, list[float]]  # sorted, for each kind of latency that was seen

    def latency_summary(self) -> dict[str, dict[str, float]]:
        """Returns the mean and the percentiles of each kind of latency, in milliseconds."""
        return {name: _summarise(values) for name, values in self.latencies_ms.items()}


def send_load(options: LoadOptions) -> LoadReport:
    """Sends all the requests, each when it is due, and waits for their replies."""
    client = Client(options.base_url, options.api_key or os.environ.get(API_KEY_VARIABLE))
    model = options.model
    if model is None:
        model = _first_model(client, options.base_url)

    rng = random.Random(options.seed)
    pool = ThreadPoolExecutor(options.max_concurrency)
    futures = []
    started = time.perf_counter()
    due = started
    try:
        for _ in range(options.num_prompts):
            body = _random_request(options, model, rng)
            time.sleep(max(due - time.perf_counter(), 0))
            futures.append(pool.submit(client.stream, _ROUTES[options.endpoint], body, due))
            if options.request_rate:
                due += rng.expovariate(options.request_rate)
        timings = [future.result() for future in futures]
        seconds = time.perf_counter() - started
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C sends no more
    return _report(timings, seconds)


def _first_model(client: Client, base_url: str) -> str:
    try:
        name: str = client.get("/models")["data"][0]["id"]
    except (httpx2.HTTPError, ValueError, LookupError, TypeError) as error:
        message = f"cannot list the models at {base_url}: {one_line(error)}"
        raise InvalidInputError(message) from None
    return name


def _random_request(options: LoadOptions, model: str, rng: random.Random) -> Json:
    body: Json = {"model": model, "max_tokens": options.output_len}
    if options.ignore_eos:
        body["ignore_eos"] = True

    text = " ".join(rng.choices(_WORDS, k=options.input_len))
    if options.endpoint == "chat":
        body["messages"] = [{"role": "user", "content": text}]
    else:
        body["prompt"] = text
    return body


def _report(timings: list[Timing], seconds: float) -> LoadReport:
    completed = [timing for timing in timings if not timing.error]
    return LoadReport(
        completed=len(completed),
        errors=[timing.error for timing in timings if timing.error],
        seconds=seconds,
        tokens_per_second=sum(timing.tokens for timing in completed) / seconds,
        latencies_ms=_latencies_ms(completed),
    )


def _latencies_ms(timings: list[Timing]) -> dict[str, list[float]]:
    gaps = []
    for timing in timings:
        gaps += [later - earlier for earlier, later in itertools.pairwise(timing.chunk_times)]

    latencies = {
        "time_to_first_token": [timing.chunk_times[0] for timing in timings],
        "gap_between_chunks": gaps,
        "whole_request": [timing.chunk_times[-1] for timing in timings],
    }
    return {
        name: sorted(1e3 * seconds for seconds in values)
        for name, values in latencies.items()
        if values
    }


def _summarise(sorted_values: list[float]) -> dict[str, float]:
    summary = {"mean": statistics.mean(sorted_values)}
    for percentile in _PERCENTILES:
        rank = math.ceil(percentile * len(sorted_values) / 100)
        summary[f"p{percentile}"] = sorted_values[rank - 1]
    return summary
