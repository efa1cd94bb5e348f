"""`microengine bench serve`: a load generator for any OpenAI endpoint."""

import http.client
import itertools
import json
import math
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from ..config import Options
from ..errors import InvalidInputError, one_line
from ..server.options import API_KEY_VARIABLE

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
_PERCENTILES = (50, 90, 99)


class LoadOptions(Options, frozen=True, kw_only=True):
    base_url: Annotated[str, Meta(pattern="^https?://.", description="the endpoint")] = (
        "http://127.0.0.1:8000/v1"
    )
    model: Annotated[
        str | None, Meta(description="the name to ask for (default: the first that it lists)")
    ] = None
    api_key: Annotated[str | None, Meta(description=f"the key to send, or ${API_KEY_VARIABLE}")] = (
        None
    )
    endpoint: Annotated[Literal["completions", "chat"], Meta(description="the route to call")] = (
        "completions"
    )
    num_prompts: Annotated[int, Meta(ge=1, description="how many requests to send")] = 100
    request_rate: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Poisson arrivals a second (default: all at once)"),
    ] = None
    max_concurrency: Annotated[int, Meta(ge=1, le=4096, description="the most open requests")] = 256
    input_len: Annotated[int, Meta(ge=1, description="words in a prompt, each about a token")] = 128
    output_len: Annotated[int, Meta(ge=1, description="max_tokens")] = 128
    ignore_eos: Annotated[
        bool, Meta(description="send this extra field, which some endpoints refuse")
    ] = True
    seed: Annotated[
        int | None, Meta(description="fixes prompts and arrivals, so a repeat meets a warm cache")
    ] = None
    json: Annotated[bool, Meta(description="print the results as JSON")] = False
    plot: Annotated[str | None, Meta(description="an image file for the latency distributions")] = (
        None
    )


class Timing(NamedTuple):
    """Times are seconds since the request was due, so waiting for a free connection counts."""

    chunks: list[float]
    tokens: int
    error: str | None = None


class Client:
    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self._url = urlsplit(base_url)
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def open(self, route: str, body: dict[str, Any] | None = None) -> http.client.HTTPResponse:
        kind = (
            http.client.HTTPSConnection
            if self._url.scheme == "https"
            else http.client.HTTPConnection
        )
        connection = kind(self._url.netloc, timeout=600)
        path, headers = self._url.path.rstrip("/") + route, self._headers | {"Connection": "close"}
        connection.request(
            "POST" if body else "GET", path, msgspec.json.encode(body) if body else None, headers
        )
        if (response := connection.getresponse()).status != 200:
            with response:
                raise http.client.HTTPException(
                    f"HTTP {response.status}: {response.read(300).decode(errors='replace')}"
                )
        return response

    def stream(self, route: str, body: dict[str, Any], due: float) -> Timing:
        chunks: list[float] = []
        tokens, finished = None, False
        try:
            with self.open(
                route, body | {"stream": True, "stream_options": {"include_usage": True}}
            ) as response:
                for line in response:
                    if line.startswith(b"data:") and b"[DONE]" not in line[:13]:
                        event = msgspec.json.decode(line[5:])
                        if event.get("error"):
                            return Timing(chunks, 0, str(event["error"]))
                        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
                        for choice in event.get("choices") or ():
                            finished |= choice.get("finish_reason") is not None
                            delta = choice.get("delta") or {}
                            if choice.get("text") or any(
                                value for key, value in delta.items() if key != "role"
                            ):
                                chunks.append(time.perf_counter() - due)
        except (OSError, http.client.HTTPException, ValueError, AttributeError) as error:
            return Timing(chunks, 0, one_line(error))
        chunks = chunks or [time.perf_counter() - due]
        return Timing(
            chunks,
            len(chunks) if tokens is None else tokens,
            None if finished else "the stream was cut short",
        )


def _run(options: LoadOptions) -> tuple[list[Timing], float]:
    client = Client(options.base_url, options.api_key or os.environ.get(API_KEY_VARIABLE))
    model = options.model
    if model is None:
        try:
            with client.open("/models") as response:
                model = json.load(response)["data"][0]["id"]
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise InvalidInputError(
                f"cannot list the models at {options.base_url}: {one_line(error)}"
            ) from None
    rng, futures = random.Random(options.seed), []
    common = {"model": model, "max_tokens": options.output_len} | (
        {"ignore_eos": True} if options.ignore_eos else {}
    )
    pool = ThreadPoolExecutor(options.max_concurrency)
    started = due = time.perf_counter()
    try:
        for _ in range(options.num_prompts):
            text = " ".join(rng.choices(_WORDS, k=options.input_len))
            time.sleep(max(due - time.perf_counter(), 0))
            if options.endpoint == "chat":
                body = common | {"messages": [{"role": "user", "content": text}]}
                futures.append(pool.submit(client.stream, "/chat/completions", body, due))
            else:
                futures.append(
                    pool.submit(client.stream, "/completions", common | {"prompt": text}, due)
                )
            due += rng.expovariate(options.request_rate) if options.request_rate else 0
        return [future.result() for future in futures], time.perf_counter() - started
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _plot(latencies: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    for column, (name, values) in enumerate(latencies.items(), 1):
        axes = figure.add_subplot(
            1, len(latencies), column, xlabel=f"{name.replace('_', ' ')}, ms", ylabel="share"
        )
        axes.ecdf(values)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot write the plot: {one_line(error)}", "plot") from None


def load(values: dict[str, Any]) -> int:
    """Send load to an OpenAI endpoint, and report throughput and latency."""
    options = LoadOptions(**values)
    if options.plot and not find_spec("matplotlib"):
        raise InvalidInputError("--plot needs matplotlib: pip install 'microengine[plot]'", "plot")
    timings, seconds = _run(options)
    good, errors = (
        [each for each in timings if not each.error],
        [each.error for each in timings if each.error],
    )
    series = {
        "time_to_first_token": [each.chunks[0] for each in good],
        "gap_between_chunks": [b - a for each in good for a, b in itertools.pairwise(each.chunks)],
        "whole_request": [each.chunks[-1] for each in good],
    }
    latencies = {
        name: sorted(1e3 * value for value in times) for name, times in series.items() if times
    }
    summary = {
        name: {"mean": statistics.mean(ms)}
        | {f"p{p}": ms[math.ceil(p * len(ms) / 100) - 1] for p in _PERCENTILES}
        for name, ms in latencies.items()
    }
    speed = sum(each.tokens for each in good) / seconds
    if options.json:
        counts = {
            "completed": len(good),
            "failed": len(errors),
            "seconds": seconds,
            "output_tokens_per_second": speed,
        }
        print(json.dumps(counts | {"latency_ms": summary}))
    else:
        print(
            f"{len(good)} completed and {len(errors)} failed in {seconds:.1f} s: {speed:.1f} output tokens/s"
        )
        for name, figures in summary.items():
            print(
                f"{name.replace('_', ' ') + ', ms':25}"
                + "".join(f"{k:>6}{v:9.1f}" for k, v in figures.items())
            )
    if errors:
        print(f"microengine: the first failure: {errors[0]}", file=sys.stderr)
    if options.plot and latencies:
        _plot(latencies, options.plot)
    return 1 if errors else 0
