"""One case of the sampler benchmark: the same step three ways."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from microengine_kernels.transfer import HOST, send

from ..sampling.params import SamplingParams
from ..sampling.sampler import Sampler
from ..sampling.state import SamplingState
from ..worker.devices import load_cpu_kernels

_PARAMS = SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
_HISTORY = 200
_ROUND_SECONDS = 0.05


def _logits(shape: str, rows: int, size: int, generator: torch.Generator) -> torch.Tensor:
    """Flat logits put most of the vocabulary in the nucleus. Peaked ones have a head of 100 tokens, as a model's do."""
    logits = torch.randn(rows, size, generator=generator)
    if shape == "flat":
        return logits * 0.5
    head = torch.randint(size, (rows, 100), generator=generator)
    return (logits * 2.5).scatter_(1, head, (20 - 2 * torch.arange(1, 101).log()).expand(rows, -1))


class SamplerCase:
    def __init__(
        self, shape: str, rows: int, size: int, history: Sequence[int] | None = None
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        self._logits = _logits(shape, rows, size, generator)
        random_history = torch.randint(size, (rows, _HISTORY), generator=generator)
        self._history = (
            random_history if history is None else torch.tensor(history).expand(rows, -1)
        )
        self._draws = [(SamplingState(_PARAMS, ids), ()) for ids in self._history.tolist()]
        self._sampler = Sampler(
            size, load_cpu_kernels("auto", torch.get_num_threads()), HOST, False
        )
        self._processors = LogitsProcessorList(
            [
                RepetitionPenaltyLogitsProcessor(_PARAMS.repetition_penalty),
                TemperatureLogitsWarper(_PARAMS.temperature),
                TopPLogitsWarper(_PARAMS.top_p),
            ]
        )

    def sampler(self) -> object:
        """All that the engine does for a step, from packing the rows to having the ids in Python."""
        for state, _ in self._draws:  # new noise and a changed entry, without wearing the peak down
            state.record(state.prompt_token_ids[0])
        work = self._sampler.prepare(self._draws)
        return self._sampler(self._logits, work, send(work.uploads, HOST)).wait()

    def transformers(self) -> object:
        scores = self._processors(self._history, self._logits)  # type: ignore[arg-type]
        return torch.multinomial(scores.softmax(-1), 1).tolist()

    def read(self) -> object:
        return self._logits.sum()

    def median_seconds(self, repeats: int) -> dict[str, float]:
        ways = {"sampler": self.sampler, "transformers": self.transformers, "read": self.read}
        rounds = [
            {name: seconds_per_call(way) for name, way in ways.items()} for _ in range(repeats)
        ]
        return {name: statistics.median(times[name] for times in rounds) for name in ways}


def seconds_per_call(function: Callable[[], object]) -> float:
    time.sleep(_ROUND_SECONDS)  # for the other thread pool to stop spinning
    times: list[float] = []
    while sum(times) < _ROUND_SECONDS:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
