"""The standard benchmark workloads: random prompts and fixed output lengths."""

import random
from typing import Any, NamedTuple

from ..core.sampling.params import SamplingParams

GREEDY = {"temperature": 0.0}


class Workload(NamedTuple):
    """A set of requests that are all sent at once."""

    lengths: list[tuple[int, int]]  # the tokens in each request's prompt, and in its output
    sampling: dict[str, Any]  # keywords of `SamplingParams`
    counts_prompt: bool = False  # whether its speed is in prompt tokens, or in output tokens

    @property
    def prompt_lengths(self) -> list[int]:
        return [prompt for prompt, _ in self.lengths]

    @property
    def output_lengths(self) -> list[int]:
        return [output for _, output in self.lengths]

    @property
    def tokens(self) -> int:
        """The number of tokens that the workload's tokens/s counts."""
        if self.counts_prompt:
            return sum(self.prompt_lengths)
        return sum(self.output_lengths)

    def prompts(self, vocab_size: int, repeat: int) -> list[list[int]]:
        """Returns random prompts. They are new for each repeat, so that no cache can help."""
        rng = random.Random(f"{self.lengths} {repeat}")
        return [rng.choices(range(vocab_size), k=length) for length in self.prompt_lengths]

    def params(self) -> list[SamplingParams]:
        """Returns each request's sampling parameters, which fix its output length."""
        return [
            SamplingParams(max_tokens=length, ignore_eos=True, **self.sampling)
            for length in self.output_lengths
        ]


def random_lengths(requests: int, shortest: int, longest: int) -> list[tuple[int, int]]:
    """Chooses a prompt length and an output length for each request, the same ones every time."""
    rng = random.Random(0)
    return [
        (rng.randint(shortest, longest), rng.randint(shortest, longest)) for _ in range(requests)
    ]


WORKLOADS = {
    "single": Workload(lengths=[(32, 128)], sampling=GREEDY),
    "prefill": Workload(lengths=[(2048, 1)], sampling=GREEDY, counts_prompt=True),
    "batch": Workload(
        lengths=random_lengths(requests=32, shortest=32, longest=192),
        sampling={"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
    ),
}
