"""The standard benchmark workloads: random prompts and fixed output lengths."""

import random
from typing import Any, NamedTuple

from ..sampling.params import SamplingParams


class Workload(NamedTuple):
    lengths: list[tuple[int, int]]  # each request's prompt and output
    sampling: dict[str, Any]
    counts_prompt: bool = False

    @property
    def tokens(self) -> int:
        """What the workload's tokens/s counts."""
        return sum(prompt if self.counts_prompt else output for prompt, output in self.lengths)

    def prompts(self, vocab_size: int, repeat: int) -> list[list[int]]:
        """New for each repeat, so that no cache can help."""
        rng = random.Random(f"{self.lengths} {repeat}")
        return [rng.choices(range(vocab_size), k=length) for length, _ in self.lengths]

    def params(self) -> list[SamplingParams]:
        return [
            SamplingParams(max_tokens=output, ignore_eos=True, **self.sampling)
            for _, output in self.lengths
        ]


_lengths = random.Random(0)

WORKLOADS = {
    "single": Workload([(32, 128)], {"temperature": 0.0}),
    "prefill": Workload([(2048, 1)], {"temperature": 0.0}, counts_prompt=True),
    "batch": Workload(
        [(_lengths.randint(32, 192), _lengths.randint(32, 192)) for _ in range(32)],
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
    ),
}
