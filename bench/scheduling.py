"""Measures speculation, the prefix cache, `max_step_ms` and the scheduler's own cost, on real text."""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from microengine import Engine, SamplingParams
from microengine.config import DEFAULT_MODEL
from microengine.engine.request import Request
from microengine.sampling.sampler import Sample
from microengine.scheduler.blocks import BlockPool
from microengine.scheduler.cost import CostModel, Shape
from microengine.scheduler.scheduler import Scheduler

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROSE = " ".join(" ".join(topics.values()).split())  # Python's reference manual
SUBJECTS = [
    "the sea",
    "learning to cook",
    "ancient Rome",
    "black holes",
    "friendship",
    "bicycles",
    "jazz",
    "sleep",
]
ASKS = [
    "Write a short story about {}.",
    "Tell me about {}.",
    "Why do people care about {}?",
    "Write a poem on {}.",
]


def excerpt(engine: Engine, length: int, rng: random.Random) -> list[int]:
    start = rng.randrange(len(PROSE) - 10 * length)
    return engine._core.inputs.tokenizer.encode(PROSE[start : start + 10 * length])[:length]


def seconds_in_turns(
    engines: list[Engine], texts: list[str], params: SamplingParams
) -> list[float]:
    """The time that each engine takes. Whichever is behind runs next, so both meet the machine's same moods."""
    deltas: list[list[object]] = [[] for _ in engines]
    seconds, busy = [0.0 for _ in engines], list(range(len(engines)))
    for engine, received in zip(engines, deltas, strict=True):
        for text in texts:
            ids = engine._core.inputs.encode_chat([{"role": "user", "content": text}])
            engine._core.submit(engine._core.inputs.requests(ids, params)[0], received.append)
    while busy:
        index = min(busy, key=lambda index: len(deltas[index]))
        started = time.perf_counter()
        if not all(engines[index]._core.step() for _ in range(4)):
            busy.remove(index)
        seconds[index] += time.perf_counter() - started
    assert len(set(map(len, deltas))) == 1
    return seconds


def against_off(
    name: str, jobs: list[tuple[list[str], SamplingParams]], model: str, **options: Any
) -> None:
    """Runs each job with and without speculation. The first job warms up."""
    with tempfile.TemporaryDirectory() as folder:
        trace, ratios = Path(folder, "on.json"), []
        common: dict[str, Any] = {"model": model, "enable_prefix_caching": False}
        with (
            Engine(**common, speculation="off", trace=Path(folder, "off.json")) as off,
            Engine(**common, **options, trace=trace) as on,
        ):
            for index, job in enumerate(jobs):
                order = 1 if index % 2 else -1
                plain, drafted = seconds_in_turns([off, on][::order], *job)[::order]
                ratios.append(plain / drafted)
            stats, cost = on.stats(), on._core.scheduler.cost
        events = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    steps = [event for event in events if event["args"]]
    total = sum(step["dur"] for step in steps)
    drafting = sum(event["dur"] for event in events if event["name"] == "draft") / total
    # What the drafts added to each step, by the engine's cost model, and of that the rejected share.
    added = sum(step["dur"] * (1 - time_share_without_drafts(cost, step["args"])) for step in steps)
    rejected = added / total * (1 - stats["accepted_tokens"] / max(stats["draft_tokens"], 1))
    low, median, high = statistics.quantiles(ratios[1:])
    print(
        f"{name}: {median:.2f}x of off (quartiles {low:.2f} to {high:.2f}, {len(jobs) - 1} pairs); "
        f"{stats['accepted_tokens']} of {stats['draft_tokens']} drafts accepted; "
        f"{drafting:.1%} of the time on drafting, {rejected:.1%} on rejected rows",
        flush=True,
    )


def time_share_without_drafts(cost: CostModel, step: dict[str, int]) -> float:
    def seconds(rows: int) -> float:
        return cost.seconds(Shape(rows, rows, 100 * step["requests"], 100 * rows))

    return seconds(step["tokens"] - step["drafts"]) / seconds(step["tokens"])


def editing(pairs: int) -> None:
    source = Path(textwrap.__file__).read_text()
    code = source[source.index("def indent(") : source.index('if __name__ == "__main__"')].strip()
    ask = f"Rename the variable `text` to `content` in this code, and repeat all of it:\n\n```python\n{code}\n```"
    against_off(
        "editing, ngram", [([ask], SamplingParams(temperature=0))] * (1 + pairs), DEFAULT_MODEL
    )


def chat(pairs: int) -> None:
    texts = [ask.format(subject) for ask in ASKS for subject in SUBJECTS]
    for requests, count in ((1, 2 * pairs), (32, pairs)):
        params = [
            SamplingParams(temperature=0.7, top_p=0.9, seed=seed, max_tokens=96)
            for seed in range(1 + count)
        ]
        jobs = [(random.Random(each.seed).sample(texts, requests), each) for each in params]
        against_off(f"chat x{requests}, ngram", jobs, DEFAULT_MODEL)
        against_off(f"chat x{requests}, draft", jobs, LARGER_MODEL, draft_model=DEFAULT_MODEL)


def prefix(_: int) -> None:
    rng, ratios = random.Random(0), []
    with Engine(enable_prefix_caching=False) as off, Engine() as on:
        for _ in range(3):
            system = excerpt(on, 1024, rng)
            prompts, seconds = [system + excerpt(on, 32, rng) for _ in range(32)], []
            for engine in (off, on):
                started = time.perf_counter()
                engine.generate(prompts, SamplingParams(max_tokens=1), progress=False)
                seconds.append(time.perf_counter() - started)
            ratios.append(seconds[0] / seconds[1])
    print(
        f"shared prefix: {statistics.median(ratios):.1f}x faster ({min(ratios):.1f} to {max(ratios):.1f})"
    )


def interrupted_streams(engine: Engine, rng: random.Random) -> list[float]:
    """The times of a stream's tokens, from when a long prompt arrives until its first token."""
    core, times = engine._core, []
    streams = [
        core.inputs.requests(excerpt(engine, 64, rng), SamplingParams(ignore_eos=True))[0]
        for _ in range(4)
    ]
    for stream in streams:
        core.submit(stream, lambda _: None)
    for _ in range(16):
        core.step()
    (long,) = core.inputs.requests(excerpt(engine, 4096, rng), SamplingParams(max_tokens=1))
    core.submit(long, lambda _: None)
    started = time.perf_counter()
    while not long.finished:
        core.step()  # each gives every stream a token
        times.append(time.perf_counter() - started)
    core.abort(streams)
    return times


def pacing(pairs: int) -> None:
    from matplotlib import pyplot

    common: dict[str, Any] = {"speculation": "off", "enable_prefix_caching": False}
    engines = {
        "max_step_ms=150": Engine(max_step_ms=150, **common),
        "a fixed budget of 512": Engine(**common),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in engines}
    for seed, (name, engine) in itertools.product(range(pairs), engines.items()):
        runs[name].append(interrupted_streams(engine, random.Random(seed)))
    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for color, (name, timelines) in enumerate(runs.items()):
        gaps = [1e3 * (b - a) for times in timelines for a, b in itertools.pairwise([0, *times])]
        first_token = statistics.median(times[-1] for times in timelines)
        p99 = statistics.quantiles(gaps, n=100, method="inclusive")[98]
        print(
            f"{name}: p99 gap {p99:.0f} ms over {len(gaps)} gaps, first token after {first_token:.2f} s"
        )
        axes.plot(
            [moment for times in timelines for moment in times],
            gaps,
            ".",
            color=f"C{color}",
            label=name,
        )
    axes.axhline(150, color="grey", linewidth=0.8)
    axes.set(
        xlabel="seconds since a 4,096-token prompt arrived", ylabel="gap between tokens, ms", ylim=0
    )
    axes.legend()
    figure.savefig(Path(__file__).parent.parent / "docs/pacing.png", dpi=110)


def overhead(_: int) -> None:
    inputs, rng = Engine()._core.inputs, random.Random(0)

    def microseconds(waiting: int) -> Iterator[float]:
        scheduler = Scheduler(BlockPool(10**6, 16), 256, 8192, Request.accept)
        for _ in range(256 + waiting):
            (request,) = inputs.requests(
                rng.choices(range(9, 999), k=100), SamplingParams(repetition_penalty=1.1)
            )
            request.listener = lambda _: None
            scheduler.add(request)
        while True:
            samples = [Sample(rng.randrange(9, 999)) for _ in range(256)]
            started = time.perf_counter()
            scheduler.commit(scheduler.plan(), samples)
            yield (time.perf_counter() - started) / 256 * 1e6

    steps = list(
        itertools.islice(zip(microseconds(100), microseconds(10_000), strict=True), 8, 200)
    )
    few, many = map(statistics.mean, zip(*steps, strict=True))
    print(
        f"plan and commit at 256 running: {few:.1f} us a request with 100 waiting, {many:.1f} us with 10,000"
    )


def main() -> None:
    parts: dict[str, Callable[[int], None]] = {
        part.__name__: part for part in (editing, chat, prefix, pacing, overhead)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--pairs", type=int, default=10)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.pairs)


if __name__ == "__main__":
    main()
