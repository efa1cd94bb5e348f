"""What the sampler remembers about one sequence. It never belongs to a batch row."""

import hashlib
import math
import secrets
import struct
from array import array
from collections.abc import Sequence

from microengine_kernels.rows import FIXED_SETTINGS, UNSEEN

from ..outputs import TokenLogprob
from .masks import Masks
from .params import SamplingParams


def _within_float32(value: float) -> float:
    """Keeps a factor away from 0 and infinity, whose products with a logit can be NaN."""
    return min(max(value, 1e-30), 1e30)


class SamplingState:
    def __init__(
        self,
        params: SamplingParams,
        prompt_token_ids: Sequence[int],
        masks: Masks | None = None,
        choice: int = 0,
    ) -> None:
        self.params, self.prompt_token_ids, self.masks, self.choice = (
            params,
            prompt_token_ids,
            masks,
            choice,
        )
        self.output: list[int] = []
        self.prompt_logprobs: list[TokenLogprob | None] = [None]  # nothing predicts the first token
        self.error: str | None = None
        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.settings = FIXED_SETTINGS.pack(
            _within_float32(1 / params.temperature) if params.temperature else 0.0,
            math.log(params.min_p) if params.min_p else -math.inf,
            _within_float32(params.top_p),
            _within_float32(params.repetition_penalty),
            params.frequency_penalty,
            params.presence_penalty,
            min(max(params.top_k, 0), 2**31 - 1),
            hashlib.blake2b(struct.pack("<2Q", seed, choice), digest_size=8).digest(),
        )
        # Whether a draw needs the token before it on the host.
        self.reads_tokens = bool(params.logits_processors or (masks and masks.reads_tokens))
        self.penalized = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )

        # The layout of `SamplingRows.entries`, and the entries that the sampler's table has not seen.
        self.entries = array("i")
        self.changed: set[int] = set()
        self._index_of: dict[int, int] = {}
        counts = dict.fromkeys(prompt_token_ids if params.repetition_penalty != 1 else (), 0)
        for token, bias in (params.logit_bias or {}).items():
            self._add(
                token, counts.pop(token, UNSEEN), *struct.unpack("=i", struct.pack("=f", bias))
            )
        for token in counts:
            self._add(token, 0)

    def _add(self, token: int, count: int, bias_bits: int = 0) -> None:
        self._index_of[token] = len(self._index_of)
        self.entries.extend((token, count, bias_bits))

    def record(self, token: int) -> None:
        self.output.append(token)
        if self.masks is not None:
            self.masks.record(token)
        if self.penalized:
            if token not in self._index_of:
                self._add(token, 0)
            index = self._index_of[token]
            self.entries[3 * index + 1] = max(self.entries[3 * index + 1], 0) + 1
            self.changed.add(index)
