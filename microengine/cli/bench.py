"""`microengine bench`: runs the measurements of `microengine.bench`, and prints them."""

import itertools
import json
import statistics
import sys
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..bench.traffic import LoadOptions, LoadReport, send_load
from ..bench.workloads import WORKLOADS
from ..config import EngineConfig
from ..errors import InvalidInputError, one_line
from ..options import Options, pick

_Size = Annotated[int, Meta(ge=1, le=2**20)]

_SAMPLER_HEADING = (
    f"{'logits':7}{'rows':>5}{'tokens':>8}{'sampler':>12}{'vs transformers':>17}{'vs a read':>11}"
)


class ThroughputOptions(Options, frozen=True, kw_only=True):
    """The options of `bench throughput`, beside the engine's."""

    workload: Annotated[
        Literal["all", "single", "prefill", "batch"], Meta(description="what to run")
    ] = "all"
    repeats: Annotated[
        int, Meta(ge=1, description="timed runs of each workload, after one to warm up")
    ] = 3
    json: Annotated[bool, Meta(description="print every run's tokens/s as JSON")] = False


class SamplerBenchOptions(Options, frozen=True, kw_only=True):
    """The options of `bench sampler`."""

    rows: Annotated[
        tuple[_Size, ...],
        Meta(min_length=1, description="a batch size to time"),
    ] = (1, 32, 256)
    vocab_size: Annotated[
        tuple[_Size, ...],
        Meta(min_length=1, description="a row length to time"),
    ] = (49152, 151936)
    repeats: Annotated[int, Meta(ge=1, description="timed rounds of each case")] = 5
    json: Annotated[bool, Meta(description="print a JSON record for each case")] = False


def bench_throughput(values: dict[str, Any]) -> int:
    """Measure tokens/s on the standard workloads."""
    from ..api.engine import Engine
    from ..bench.throughput import repeated_speeds

    options = ThroughputOptions(**pick(values, ThroughputOptions))
    names = list(WORKLOADS) if options.workload == "all" else [options.workload]

    engine_options = pick(values, EngineConfig)
    if "draft_model" not in values and "num_speculative_tokens" not in values:
        # Replies to random prompts loop, which would flatter speculation.
        engine_options.setdefault("speculation", "off")

    speeds = {}
    with Engine(**engine_options) as engine:
        for name in names:
            speeds[name] = repeated_speeds(engine, WORKLOADS[name], options.repeats)
            if not options.json:
                print(_throughput_line(name, speeds[name]), flush=True)
    if options.json:
        print(json.dumps(speeds))
    return 0


def _throughput_line(name: str, speeds: list[float]) -> str:
    counted = "prompt" if WORKLOADS[name].counts_prompt else "output"
    spread = f"{min(speeds):.1f} to {max(speeds):.1f}"
    return f"{name:8}{statistics.median(speeds):9.1f} {counted} tokens/s  ({spread})"


def bench_sampler(values: dict[str, Any]) -> int:
    """Time the CPU sampler beside transformers' and beside one plain read of the logits."""
    from ..bench.sampler_case import LOGIT_SHAPES, SamplerCase

    options = SamplerBenchOptions(**values)
    if not options.json:
        print(_SAMPLER_HEADING)

    for shape, vocab_size, rows in itertools.product(
        LOGIT_SHAPES, options.vocab_size, options.rows
    ):
        seconds = SamplerCase(shape, rows, vocab_size).median_seconds(options.repeats)
        if options.json:
            record = {"logits": shape, "rows": rows, "vocab_size": vocab_size, "seconds": seconds}
            print(json.dumps(record), flush=True)
        else:
            print(f"{shape:7}{rows:5}{vocab_size:8}{_sampler_columns(seconds)}", flush=True)
    return 0


def _sampler_columns(seconds: dict[str, float]) -> str:
    microseconds = seconds["sampler"] * 1e6
    speedup = seconds["transformers"] / seconds["sampler"]
    reads = seconds["sampler"] / seconds["read"]
    return f"{microseconds:9.0f} us{speedup:9.0f}x faster{reads:10.1f}x"


def bench_serve(values: dict[str, Any]) -> int:
    """Send load to an OpenAI endpoint, and report throughput and latency."""
    options = LoadOptions(**values)
    if options.plot and not find_spec("matplotlib"):
        raise InvalidInputError("--plot needs matplotlib: pip install 'microengine[plot]'", "plot")

    report = send_load(options)
    if options.json:
        _print_load_json(report)
    else:
        _print_load_table(report)
    if report.errors:
        print(f"microengine: the first failure: {report.errors[0]}", file=sys.stderr)
    if options.plot and report.latencies_ms:
        _plot_latencies(report.latencies_ms, options.plot)
    return 1 if report.errors else 0


def _print_load_json(report: LoadReport) -> None:
    record = {
        "completed": report.completed,
        "failed": len(report.errors),
        "seconds": report.seconds,
        "output_tokens_per_second": report.tokens_per_second,
        "latency_ms": report.latency_summary(),
    }
    print(json.dumps(record))


def _print_load_table(report: LoadReport) -> None:
    print(
        f"{report.completed} completed and {len(report.errors)} failed "
        f"in {report.seconds:.1f} s: {report.tokens_per_second:.1f} output tokens/s"
    )
    for name, figures in report.latency_summary().items():
        columns = "".join(f"{statistic:>6}{value:9.1f}" for statistic, value in figures.items())
        print(f"{_latency_label(name):25}{columns}")


def _plot_latencies(latencies_ms: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    for column, (name, values) in enumerate(latencies_ms.items(), start=1):
        axes = figure.add_subplot(1, len(latencies_ms), column)
        axes.set(xlabel=_latency_label(name), ylabel="share")
        axes.ecdf(values)

    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot write the plot: {one_line(error)}", "plot") from None


def _latency_label(name: str) -> str:
    return name.replace("_", " ") + ", ms"
