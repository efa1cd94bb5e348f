"""Measures speculation, the prefix cache, `max_step_ms` and the scheduler's cost, on real text."""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bench.support.prose import PROSE
from bench.support.stepping import make_request, submit
from microengine import CompletionOutput, Engine, EngineStats, SamplingParams
from microengine.chat.encoder import ChatOptions
from microengine.config import DEFAULT_MODEL
from microengine.core.request import Request
from microengine.core.sampling.sampler import Sample
from microengine.core.scheduler.blocks import BlockPool
from microengine.core.scheduler.cost import CostModel, Shape
from microengine.core.scheduler.scheduler import Scheduler

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PACING_CHART = Path(__file__).parents[2] / "docs/pacing.png"

MAX_CHARACTERS_PER_TOKEN = 10
STEPS_PER_TURN = 4
TYPICAL_CONTEXT = 100  # tokens, in estimating the cost of a step
PACE_MS = 150
RUNNING_REQUESTS = 256
ORDINARY_TOKENS = range(9, 999)  # none of them ends a reply
WARM_UP_STEPS = 8
TIMED_STEPS = 192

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
QUESTIONS = [
    "Write a short story about {}.",
    "Tell me about {}.",
    "Why do people care about {}?",
    "Write a poem on {}.",
]


class Job(NamedTuple):
    """Users' messages that are sent at once, each as a conversation of its own."""

    texts: list[str]
    params: SamplingParams


@dataclass
class Contestant:
    """An engine's progress on a job."""

    engine: Engine
    deltas: list[CompletionOutput] = field(default_factory=list)
    seconds: float = 0.0
    finished: bool = False

    def submit(self, job: Job) -> None:
        chats = self.engine.internals.chats
        for text in job.texts:
            prompt = chats.encode([{"role": "user", "content": text}], ChatOptions())
            submit(self.engine, prompt.token_ids, job.params, self.deltas.append)

    def take_turn(self) -> None:
        started = time.perf_counter()
        self.finished = not all(self.engine.internals.core.step() for _ in range(STEPS_PER_TURN))
        self.seconds += time.perf_counter() - started


def excerpt(engine: Engine, length: int, rng: random.Random) -> list[int]:
    """Returns `length` tokens from a random place in the prose."""
    characters = MAX_CHARACTERS_PER_TOKEN * length
    start = rng.randrange(len(PROSE) - characters)
    return engine.internals.inputs.tokenizer.encode(PROSE[start : start + characters])[:length]


def speedup(plain: Engine, speculating: Engine, job: Job, plain_starts: bool) -> float:
    """Runs a job on both engines, and returns how many times faster the second is.

    Whichever is behind runs next, so that both meet the same noise from the machine.
    """
    off = Contestant(plain)
    on = Contestant(speculating)
    running = [off, on] if plain_starts else [on, off]
    for contestant in running:
        contestant.submit(job)

    while running:
        behind = min(running, key=lambda contestant: len(contestant.deltas))
        behind.take_turn()
        running = [contestant for contestant in running if not contestant.finished]

    assert len(off.deltas) == len(on.deltas)
    return off.seconds / on.seconds


def compare_with_no_speculation(name: str, jobs: list[Job], model: str, **options: Any) -> None:
    """Runs each job with and without speculation, and prints the gain. The first job warms up."""
    common: dict[str, Any] = {"model": model, "enable_prefix_caching": False}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "on.json")
        with (
            Engine(**common, speculation="off", trace=Path(folder, "off.json")) as off,
            Engine(**common, **options, trace=trace) as on,
        ):
            ratios = [
                speedup(off, on, job, plain_starts=index % 2 == 1) for index, job in enumerate(jobs)
            ]
            stats = on.stats()
            cost = on.internals.core.scheduler.cost
        events = json.loads(trace.read_text())

    low, median, high = statistics.quantiles(ratios[1:])
    print(
        f"{name}: {median:.2f}x of off (quartiles {low:.2f} to {high:.2f}, {len(jobs) - 1} pairs); "
        f"{stats['accepted_tokens']} of {stats['draft_tokens']} drafts accepted; "
        f"{describe_draft_costs(events, cost, stats)}",
        flush=True,
    )


def describe_draft_costs(events: list[dict[str, Any]], cost: CostModel, stats: EngineStats) -> str:
    """Says how much of a trace's time went on making drafts, and on checking rejected ones."""
    spans = [event for event in events if event["ph"] == "X"]  # those that have a duration
    steps = [span for span in spans if span["args"]]
    total = sum(step["dur"] for step in steps)
    drafting = sum(span["dur"] for span in spans if span["name"] == "draft")

    checking = sum(step["dur"] * share_added_by_drafts(cost, step["args"]) for step in steps)
    acceptance = stats["accepted_tokens"] / max(stats["draft_tokens"], 1)
    rejected = checking * (1 - acceptance)
    return (
        f"{drafting / total:.1%} of the time on drafting, {rejected / total:.1%} on rejected rows"
    )


def share_added_by_drafts(cost: CostModel, step: dict[str, int]) -> float:
    """Returns the share of a step's time that its drafts added, by the engine's cost model."""
    with_drafts = estimate_seconds(cost, step["requests"], step["tokens"])
    without_drafts = estimate_seconds(cost, step["requests"], step["tokens"] - step["drafts"])
    return 1 - without_drafts / with_drafts


def estimate_seconds(cost: CostModel, requests: int, rows: int) -> float:
    return cost.seconds(Shape(rows, rows, TYPICAL_CONTEXT * requests, TYPICAL_CONTEXT * rows))


def editing(pairs: int) -> None:
    """Measures n-gram speculation on a reply that mostly repeats its prompt."""
    source = Path(textwrap.__file__).read_text()
    code = source[source.index("def indent(") : source.index('if __name__ == "__main__"')].strip()
    text = (
        "Rename the variable `text` to `content` in this code, and repeat all of it:\n\n"
        f"```python\n{code}\n```"
    )
    job = Job([text], SamplingParams(temperature=0))
    compare_with_no_speculation("editing, ngram", [job] * (1 + pairs), DEFAULT_MODEL)


def chat_job(requests: int, seed: int) -> Job:
    texts = [question.format(subject) for question in QUESTIONS for subject in SUBJECTS]
    params = SamplingParams(temperature=0.7, top_p=0.9, seed=seed, max_tokens=96)
    return Job(random.Random(seed).sample(texts, requests), params)


def chat(pairs: int) -> None:
    """Measures both kinds of speculation on open questions, one at a time and 32 at once."""
    for requests, timed_jobs in ((1, 2 * pairs), (32, pairs)):
        jobs = [chat_job(requests, seed) for seed in range(1 + timed_jobs)]
        compare_with_no_speculation(f"chat x{requests}, ngram", jobs, DEFAULT_MODEL)
        compare_with_no_speculation(
            f"chat x{requests}, draft", jobs, LARGER_MODEL, draft_model=DEFAULT_MODEL
        )


def prefill_seconds(engine: Engine, prompts: list[list[int]]) -> float:
    started = time.perf_counter()
    engine.generate(prompts, SamplingParams(max_tokens=1), progress=False)
    return time.perf_counter() - started


def prefix(_pairs: int) -> None:
    """Measures the prefix cache on 32 prompts that share a long beginning."""
    rng = random.Random(0)
    ratios = []
    with Engine(enable_prefix_caching=False) as off, Engine() as on:
        for _ in range(3):
            shared = excerpt(on, 1024, rng)
            prompts = [shared + excerpt(on, 32, rng) for _ in range(32)]
            ratios.append(prefill_seconds(off, prompts) / prefill_seconds(on, prompts))

    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    print(f"shared prefix: {statistics.median(ratios):.1f}x faster ({spread})")


def interrupted_streams(engine: Engine, rng: random.Random) -> list[float]:
    """Returns the times of a stream's tokens, from a long prompt's arrival to its first token."""
    core = engine.internals.core
    streams = []
    for _ in range(4):
        streams.append(submit(engine, excerpt(engine, 64, rng), SamplingParams(ignore_eos=True)))
    for _ in range(16):  # until the streams are decoding steadily
        core.step()

    long = submit(engine, excerpt(engine, 4096, rng), SamplingParams(max_tokens=1))
    times = []
    started = time.perf_counter()
    while not long.finished:
        core.step()  # each gives every stream a token
        times.append(time.perf_counter() - started)

    core.abort(streams)
    return times


def gaps_ms(timelines: list[list[float]]) -> list[float]:
    """Returns how long each token of the timelines came after the one before it."""
    gaps = []
    for times in timelines:
        gaps += [1e3 * (later - earlier) for earlier, later in itertools.pairwise([0, *times])]
    return gaps


def pacing(pairs: int) -> None:
    """Measures how a long prompt holds up running streams, with and without `max_step_ms`."""
    common: dict[str, Any] = {"speculation": "off", "enable_prefix_caching": False}
    engines = {
        f"max_step_ms={PACE_MS}": Engine(max_step_ms=PACE_MS, **common),
        "a fixed budget of 512": Engine(**common),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in engines}
    for seed in range(pairs):
        for name, engine in engines.items():
            runs[name].append(interrupted_streams(engine, random.Random(seed)))

    for name, timelines in runs.items():
        gaps = gaps_ms(timelines)
        p99 = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
        first_token = statistics.median(times[-1] for times in timelines)
        print(
            f"{name}: p99 gap {p99:.0f} ms over {len(gaps)} gaps, "
            f"first token after {first_token:.2f} s"
        )
    save_pacing_chart(runs)


def save_pacing_chart(runs: dict[str, list[list[float]]]) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for name, timelines in runs.items():
        moments = list(itertools.chain.from_iterable(timelines))
        axes.plot(moments, gaps_ms(timelines), ".", label=name)
    axes.axhline(PACE_MS, color="grey", linewidth=0.8)
    axes.set_xlabel("seconds since a 4,096-token prompt arrived")
    axes.set_ylabel("gap between tokens, ms")
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(PACING_CHART, dpi=110)


def full_scheduler(engine: Engine, waiting: int, rng: random.Random) -> Scheduler[Request, Sample]:
    """Returns a scheduler with all the requests that it can run, and `waiting` more."""
    scheduler = Scheduler(BlockPool(10**6, 16), RUNNING_REQUESTS, 8192, Request.accept)
    for _ in range(RUNNING_REQUESTS + waiting):
        prompt = rng.choices(ORDINARY_TOKENS, k=100)
        scheduler.add([make_request(engine, prompt, SamplingParams(repetition_penalty=1.1))])
    return scheduler


def microseconds_per_request(scheduler: Scheduler[Request, Sample], rng: random.Random) -> float:
    """Times the planning and committing of one step, with random tokens in place of a model."""
    samples = [Sample(rng.choice(ORDINARY_TOKENS)) for _ in range(RUNNING_REQUESTS)]
    started = time.perf_counter()
    scheduler.commit(scheduler.schedule(), samples)
    return (time.perf_counter() - started) / RUNNING_REQUESTS * 1e6


def overhead(_pairs: int) -> None:
    """Measures the scheduler's own cost with a short queue and with a long one, in turns."""
    engine = Engine()
    rng = random.Random(0)
    short_queue = full_scheduler(engine, waiting=100, rng=rng)
    long_queue = full_scheduler(engine, waiting=10_000, rng=rng)

    short_times = []
    long_times = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        short_times.append(microseconds_per_request(short_queue, rng))
        long_times.append(microseconds_per_request(long_queue, rng))

    short = statistics.mean(short_times[WARM_UP_STEPS:])
    long = statistics.mean(long_times[WARM_UP_STEPS:])
    print(
        f"plan and commit at {RUNNING_REQUESTS} running: "
        f"{short:.1f} us a request with 100 waiting, {long:.1f} us with 10,000"
    )


PARTS: dict[str, Callable[[int], None]] = {
    "editing": editing,
    "chat": chat,
    "prefix": prefix,
    "pacing": pacing,
    "overhead": overhead,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--pairs", type=int, default=10)
    arguments = parser.parse_args()

    for name in arguments.parts:
        PARTS[name](arguments.pairs)


if __name__ == "__main__":
    main()
