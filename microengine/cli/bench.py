"""`microengine bench throughput`."""

import json
import statistics
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from ..config import EngineConfig
from ..errors import InvalidInputError
from ..options import Options
from .flags import pick
from .workloads import WORKLOADS, Workload

if TYPE_CHECKING:
    from ..engine import Engine


class BenchOptions(Options, frozen=True, kw_only=True):
    workload: Annotated[Literal["all", "single", "prefill", "batch"], Meta(description="what to run")] = "all"
    repeats: Annotated[int, Meta(ge=1, description="timed runs of each workload, after one to warm up")] = 3
    json: Annotated[bool, Meta(description="print every run's tokens/s as JSON")] = False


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
    from ..engine import Engine

    options = BenchOptions(**pick(values, BenchOptions))
    results = {}
    with Engine(**pick(values, EngineConfig)) as engine:
        for name in WORKLOADS if options.workload == "all" else [options.workload]:
            workload = WORKLOADS[name]
            _, *runs = (tokens_per_second(engine, workload, repeat) for repeat in range(options.repeats + 1))
            results[name] = runs
            if not options.json:
                unit = "prompt" if workload.counts_prompt else "output"
                spread = f"{min(runs):.1f} to {max(runs):.1f}"
                print(f"{name:8}{statistics.median(runs):9.1f} {unit} tokens/s  ({spread})", flush=True)
    if options.json:
        print(json.dumps(results))
    return 0
