"""What the sampler remembers about one sequence. It never belongs to a batch row."""

import hashlib
import secrets
import struct
from array import array
from collections.abc import Iterable

from .params import SamplingParams


def _within_float32(value: float) -> float:
    """Keeps a factor away from 0 and infinity, whose products with a logit can be NaN."""
    return min(max(value, 1e-30), 1e30)


class SamplingState:
    def __init__(self, params: SamplingParams, prompt_token_ids: Iterable[int], choice: int = 0) -> None:
        self.params = params
        self.floats = (
            _within_float32(1 / params.temperature) if params.temperature else 0.0,
            _within_float32(params.top_p),
            _within_float32(params.repetition_penalty),
            params.frequency_penalty,
            params.presence_penalty,
        )
        self.top_k = min(max(params.top_k, 0), 2**31 - 1)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self._choice = choice
        self._penalized = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        self._num_generated = 0
        # Pairs of (token, count in the output), and where each token's count is.
        self.seen = array("i")
        self._count_at: dict[int, int] = {}
        if params.repetition_penalty != 1:
            for token in prompt_token_ids:
                self._see(token)

    def _see(self, token: int) -> int:
        if token not in self._count_at:
            self.seen.extend((token, 0))
            self._count_at[token] = len(self.seen) - 1
        return self._count_at[token]

    def record(self, token: int) -> None:
        self._num_generated += 1
        if self._penalized:
            self.seen[self._see(token)] += 1

    def noise_key(self) -> tuple[int, int]:
        """Two int32 that fix the noise of the next draw, whatever else is in the batch."""
        message = struct.pack("<3Q", self._seed, self._choice, self._num_generated)
        low, high = struct.unpack("<2i", hashlib.blake2b(message, digest_size=8).digest())
        return low, high
