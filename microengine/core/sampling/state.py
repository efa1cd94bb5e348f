"""What the sampler remembers about one sequence."""

import hashlib
import math
import secrets
import struct
from collections.abc import Sequence

import numpy

from microengine_kernels.rows import NO_MASK, ROW_SETTINGS

from ...outputs import TokenLogprob
from .masks import Masks
from .params import SamplingParams
from .penalties import PenaltyEntries
from .rules import ReplyRules


class SamplingState:
    """One sequence's parameters, its output so far, and the penalties and masks that follow."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_token_ids: Sequence[int],
        masks: Masks | None = None,
        choice: int = 0,
        penalties: PenaltyEntries | None = None,
        rules: ReplyRules | None = None,
    ) -> None:
        """`penalties` are those of its prompt, if they have been made for several choices."""
        self.params = params
        self.prompt_token_ids = prompt_token_ids
        self.masks = masks
        self.rules = rules
        self.prediction: Sequence[int] = ()
        self.choice = choice  # which of the request's `n` replies this is
        self.settings = _fixed_settings(params, choice)
        if penalties is None and (params.has_penalty or params.logit_bias):
            penalties = PenaltyEntries(params).for_prompt(prompt_token_ids)
        self.penalties = penalties.for_reply() if penalties else None
        self.grammar = masks.grammar if masks else None
        # Whether sampling needs the token before it on the host.
        self.reads_tokens = bool(
            params.logits_processors or rules or (masks and masks.reads_tokens)
        )
        # Whether its row needs more than settings: penalties, masks, processors or logprobs.
        self.has_extras = bool(self.penalties or masks or self.reads_tokens)
        self.has_extras |= params.logprobs is not None

        self.has_late_masks = False  # whether a step has ever gone on without its mask
        self.output: list[int] = []
        self.prompt_logprobs: list[TokenLogprob | None] | None = None
        if params.prompt_logprobs is not None and choice == 0:  # it scores the prompt for them all
            self.prompt_logprobs = [None]  # nothing predicts the first token
        self.error: str | None = None  # why a logits processor failed

    def record(self, token: int) -> None:
        """Adds a token to the output."""
        self.output.append(token)
        if self.grammar is not None:
            self.grammar.record(token)
        if self.penalties is not None:
            self.penalties.record(token)
        if self.rules is not None:
            self.rules = self.rules.after((token,))

    def close(self) -> None:
        if self.grammar is not None:
            self.grammar.close()

    def can_follow(self, drafts: Sequence[int], deadline: float) -> bool:
        """Returns whether the masks after these drafts are made by `time.monotonic`'s deadline."""
        return self.grammar is None or self.grammar.prepare(drafts, deadline)


def _fixed_settings(params: SamplingParams, choice: int) -> numpy.ndarray:
    """Returns the sequence's row of settings as int32, less those that change from step to step."""
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    key = hashlib.blake2b(struct.pack("<2Q", seed, choice), digest_size=8).digest()

    row = numpy.zeros(1, ROW_SETTINGS)
    if params.temperature:
        row["inverse_temperature"] = _within_float32(1 / params.temperature)
    row["log_min_p"] = math.log(params.min_p) if params.min_p else -math.inf
    row["top_p"] = _within_float32(params.top_p)
    row["top_k"] = min(max(params.top_k, 0), 2**31 - 1)
    row["repetition_penalty"] = _within_float32(params.repetition_penalty)
    row["frequency_penalty"] = params.frequency_penalty
    row["presence_penalty"] = params.presence_penalty
    row["key_low"], row["key_high"] = struct.unpack("=2i", key)
    row["mask_index"] = NO_MASK
    return row.view(numpy.int32)


def _within_float32(value: float) -> float:
    """Keeps a factor away from 0 and infinity, whose products with a logit can be NaN."""
    return min(max(value, 1e-30), 1e30)
