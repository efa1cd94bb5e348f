"""The workloads of run.py, and the rows that show them."""

from bench.gpu.job import OTHER_LOGPROBS, OTHER_TOKENS, Requests, SamplerCase, TimedWorkload
from bench.gpu.limits import VALUE_BYTES, Work, least_work
from bench.gpu.table import Count, Duration, Row, Speed
from bench.support.random_model import Shape
from microengine.bench.workloads import GREEDY, random_lengths

TOY_SCALE = 32  # --toy divides every length and budget by this

SINGLE = "`gpu-single`"
BATCH = "`gpu-batch`"
SHORT_PROMPT = "a 128-token prompt"
LONG_PROMPT = "an 8,192-token prompt"
OVER_HTTP = "`gpu-batch` over HTTP"

_WARM = {"temperature": 0.6}
_NUCLEUS = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}

SAMPLER_CASES = {
    "a sampled row": SamplerCase(num_rows=1, sampling=_WARM),
    "a row with top-p and a penalty": SamplerCase(num_rows=1, sampling=_NUCLEUS),
    "256 sampled rows": SamplerCase(num_rows=256, sampling=_WARM),
}


def timed_workloads(scale: int) -> dict[str, TimedWorkload]:
    """Returns the workloads that are timed offline, divided by `scale`."""
    lengths = random_lengths(requests=256 // scale, shortest=100, longest=1024)
    batch = Requests(
        prompt_lengths=[prompt // scale for prompt, _ in lengths],
        output_lengths=[output // scale for _, output in lengths],
        sampling=_WARM,
    )
    single = Requests([128 // scale], [512 // scale], GREEDY)
    short_prompt = Requests([128 // scale], [1], GREEDY)
    long_prompt = Requests([8192 // scale], [1], GREEDY)
    return {
        SINGLE: TimedWorkload(single, budget_seconds=6 / scale),
        BATCH: TimedWorkload(batch, budget_seconds=14 / scale),
        SHORT_PROMPT: TimedWorkload(short_prompt, budget_seconds=1 / scale),
        LONG_PROMPT: TimedWorkload(long_prompt, budget_seconds=2 / scale),
    }


def seeded_requests(scale: int) -> Requests:
    """Returns the requests that are compared alone and batched."""
    lengths = random_lengths(requests=12, shortest=32, longest=700)
    return Requests(
        prompt_lengths=[prompt // scale for prompt, _ in lengths],
        output_lengths=[64 // scale] * len(lengths),
        sampling=_WARM,
    )


def model_rows(shape: Shape, scale: int) -> list[Row]:
    """Returns the rows that every shape has."""
    requests = {name: workload.requests for name, workload in timed_workloads(scale).items()}
    work = {name: least_work(shape, each) for name, each in requests.items()}
    num_seeded = len(seeded_requests(scale).prompt_lengths)
    return [
        Speed(SINGLE, work[SINGLE], tokens=sum(requests[SINGLE].output_lengths)),
        Speed(BATCH, work[BATCH], tokens=sum(requests[BATCH].output_lengths)),
        Duration(SHORT_PROMPT, work[SHORT_PROMPT], unit="ms"),
        Speed(LONG_PROMPT, work[LONG_PROMPT], tokens=sum(requests[LONG_PROMPT].prompt_lengths)),
        Count(OTHER_LOGPROBS, out_of=num_seeded),
        Count(OTHER_TOKENS, out_of=num_seeded),
    ]


def overhead_rows(shape: Shape, scale: int) -> list[Row]:
    """Returns the rows of the server and the sampler, which matter most beside a small model."""
    batch = timed_workloads(scale)[BATCH].requests
    tokens = sum(batch.output_lengths)
    rows: list[Row] = [Speed(OVER_HTTP, least_work(shape, batch), tokens, offline_name=BATCH)]
    for name, case in SAMPLER_CASES.items():
        logits_bytes = case.num_rows * shape["vocab_size"] * VALUE_BYTES
        rows.append(Duration(name, Work(bytes_read=logits_bytes, flops=0), unit="µs"))
    return rows
