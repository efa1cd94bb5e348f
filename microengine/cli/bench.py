"""`microengine bench throughput` and `microengine bench sampler`."""

import itertools
import json
import statistics
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from ..bench.workloads import WORKLOADS, Workload
from ..config import EngineConfig, Options, pick
from ..errors import InvalidInputError

if TYPE_CHECKING:
    from ..engine.engine import Engine


_Size = Annotated[int, Meta(ge=1, le=2**20)]


class BenchOptions(Options, frozen=True, kw_only=True):
    workload: Annotated[
        Literal["all", "single", "prefill", "batch"], Meta(description="what to run")
    ] = "all"
    repeats: Annotated[
        int, Meta(ge=1, description="timed runs of each workload, after one to warm up")
    ] = 3
    json: Annotated[bool, Meta(description="print every run's tokens/s as JSON")] = False


class SamplerBenchOptions(Options, frozen=True, kw_only=True):
    rows: Annotated[tuple[_Size, ...], Meta(min_length=1, description="a batch size to time")] = (
        1,
        32,
        256,
    )
    vocab_size: Annotated[
        tuple[_Size, ...], Meta(min_length=1, description="a row length to time")
    ] = (49152, 151936)
    repeats: Annotated[int, Meta(ge=1, description="timed rounds of each case")] = 5
    json: Annotated[bool, Meta(description="print a JSON record for each case")] = False


def tokens_per_second(engine: "Engine", workload: Workload, repeat: int) -> float:
    prompts, params = workload.prompts(engine.vocab_size, repeat), workload.params()
    started = time.perf_counter()
    results = engine.generate(prompts, params, progress=False)
    seconds = time.perf_counter() - started
    for result, (_, length) in zip(results, workload.lengths, strict=True):
        if len((output := result.outputs[0]).token_ids) != length:
            cause = output.error or f"max_model_len={engine.max_model_len} is too small"
            raise InvalidInputError(f"a request of the workload ended early: {cause}")
    return workload.tokens / seconds


def throughput(values: dict[str, Any]) -> int:
    """Measure tokens/s on the standard workloads."""
    from ..engine.engine import Engine

    options = BenchOptions(**pick(values, BenchOptions))
    results = {}
    if not values.keys() & {"draft_model", "num_speculative_tokens"}:
        values = {
            "speculation": "off"
        } | values  # replies to random prompts loop, which would flatter it
    with Engine(**pick(values, EngineConfig)) as engine:
        for name in WORKLOADS if options.workload == "all" else [options.workload]:
            workload = WORKLOADS[name]
            _, *runs = (
                tokens_per_second(engine, workload, repeat) for repeat in range(options.repeats + 1)
            )
            results[name] = runs
            if not options.json:
                unit = "prompt" if workload.counts_prompt else "output"
                spread = f"{min(runs):.1f} to {max(runs):.1f}"
                print(
                    f"{name:8}{statistics.median(runs):9.1f} {unit} tokens/s  ({spread})",
                    flush=True,
                )
    if options.json:
        print(json.dumps(results))
    return 0


def sampler(values: dict[str, Any]) -> int:
    """Time the CPU sampler beside transformers' and beside one plain read of the logits."""
    from ..bench.sampler_case import SamplerCase

    options = SamplerBenchOptions(**values)
    if not options.json:
        print(
            f"{'logits':7}{'rows':>5}{'tokens':>8}{'sampler':>12}{'vs transformers':>17}{'vs a read':>11}"
        )
    for shape, size, rows in itertools.product(
        ("peaked", "flat"), options.vocab_size, options.rows
    ):
        seconds = SamplerCase(shape, rows, size).median_seconds(options.repeats)
        ours, theirs, read = seconds["sampler"], seconds["transformers"], seconds["read"]
        line = f"{shape:7}{rows:5}{size:8}{ours * 1e6:9.0f} us{theirs / ours:9.0f}x faster{ours / read:10.1f}x"
        record = {"logits": shape, "rows": rows, "vocab_size": size, "seconds": seconds}
        print(json.dumps(record) if options.json else line, flush=True)
    return 0
