"""Times the CPU sampler beside transformers' and beside one plain read of the logits."""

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

from microengine_kernels.transfer import HOST, upload

from ..core.sampling.params import SamplingParams
from ..core.sampling.sampler import Sampler
from ..core.sampling.state import SamplingState
from ..startup.devices import load_cpu_kernels

LOGIT_SHAPES = ("peaked", "flat")

_PARAMS = SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1)
_HISTORY_TOKENS = 200
_HEAD_TOKENS = 100
_ROUND_SECONDS = 0.05


class SamplerCase:
    """One batch of logits, and three ways to take a step on it.

    `history` holds the tokens that the repetition penalty applies to. It is random by default.
    """

    def __init__(
        self, shape: str, rows: int, vocab_size: int, history: Sequence[int] | None = None
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        self._logits = _random_logits(shape, rows, vocab_size, generator)
        if history is None:
            self._history = torch.randint(vocab_size, (rows, _HISTORY_TOKENS), generator=generator)
        else:
            self._history = torch.tensor(history).expand(rows, -1)

        cpu_kernels = load_cpu_kernels("auto", torch.get_num_threads())
        self._sampler = Sampler(vocab_size, cpu_kernels, HOST, False)
        self._draws = [(SamplingState(_PARAMS, ids), ()) for ids in self._history.tolist()]

        self._processors = LogitsProcessorList(
            [
                RepetitionPenaltyLogitsProcessor(_PARAMS.repetition_penalty),
                TemperatureLogitsWarper(_PARAMS.temperature),
                TopPLogitsWarper(_PARAMS.top_p),
            ]
        )

    def sampler(self) -> object:
        """Samples as the engine does, from packing the rows to having the ids in Python."""
        # Repeating an old token gives new noise and a changed entry, without wearing the peak down.
        for state, _ in self._draws:
            state.record(state.prompt_token_ids[0])
        work = self._sampler.prepare(self._draws)
        return self._sampler.sample(self._logits, work, upload(work.uploads, HOST)).wait()

    def transformers(self) -> object:
        """Samples as transformers' `generate` does."""
        scores = self._processors(self._history, self._logits)  # type: ignore[arg-type]
        return torch.multinomial(scores.softmax(-1), 1).tolist()

    def read(self) -> object:
        """Reads the logits once, which is the least that any sampler must do."""
        return self._logits.sum()

    def median_seconds(self, repeats: int) -> dict[str, float]:
        """Times the three ways in turns, and returns the seconds that a step of each takes."""
        ways = {"sampler": self.sampler, "transformers": self.transformers, "read": self.read}
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(repeats):
            for name, way in ways.items():
                times[name].append(seconds_per_call(way))
        return {name: statistics.median(seconds) for name, seconds in times.items()}


def seconds_per_call(function: Callable[[], object]) -> float:
    """Calls a function over and over for one short round, and returns its median time."""
    time.sleep(_ROUND_SECONDS)  # for the other thread pool to stop spinning
    times: list[float] = []
    while sum(times) < _ROUND_SECONDS:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _random_logits(
    shape: str, rows: int, vocab_size: int, generator: torch.Generator
) -> torch.Tensor:
    """Returns logits of one of `LOGIT_SHAPES`.

    Flat logits put most of the vocabulary in the nucleus. Peaked ones have a head of a few likely
    tokens, as a model's do.
    """
    noise = torch.randn(rows, vocab_size, generator=generator)
    if shape == "flat":
        return noise * 0.5

    head_ids = torch.randint(vocab_size, (rows, _HEAD_TOKENS), generator=generator)
    ranks = torch.arange(1, _HEAD_TOKENS + 1)
    head_logits = 20 - 2 * ranks.log()  # probability falls with the square of the rank
    return (noise * 2.5).scatter_(1, head_ids, head_logits.expand(rows, -1))
