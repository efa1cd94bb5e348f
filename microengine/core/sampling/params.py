"""The parameters of a request."""

import reprlib
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import force_setattr

from ...errors import InvalidInputError
from ...options import Options
from . import param_types as types
from .param_types import BestTokens, StructuredOutputsParams, Text, TokenId

# A processor is called as (output ids, logits) or as (prompt ids, output ids, logits).
# It returns new logits, or edits them in place.
LogitsProcessor = Callable[..., Any]


class SamplingParams(Options, frozen=True, kw_only=True):
    """How one request samples and when it stops. By default there is no filter or penalty."""

    n: Annotated[int, Meta(ge=1, le=1024, description="how many replies to draw")] = 1
    max_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="the most tokens to generate; the context also ends a reply"),
    ] = 256
    min_tokens: Annotated[
        int, Meta(ge=0, description="nothing stops the reply before this many tokens")
    ] = 0
    temperature: Annotated[float, Meta(ge=0, description="0 is greedy")] = 1.0
    top_k: Annotated[int, Meta(ge=-1, description="keep the k best tokens; 0 or -1 is off")] = 0
    top_p: Annotated[
        float, Meta(gt=0, le=1, description="keep the best tokens that hold this much probability")
    ] = 1.0
    min_p: Annotated[
        float, Meta(ge=0, le=1, description="drop tokens below this share of the best one's odds")
    ] = 0.0
    repetition_penalty: Annotated[
        float, Meta(gt=0, description="weakens tokens of the prompt and the output; 1 is off")
    ] = 1.0
    frequency_penalty: Annotated[
        float, Meta(ge=-2, le=2, description="for each time a token was generated")
    ] = 0.0
    presence_penalty: Annotated[
        float, Meta(ge=-2, le=2, description="once a token has been generated")
    ] = 0.0
    dry_multiplier: types.DryMultiplier = 0.0
    dry_base: types.DryBase = 1.75
    dry_allowed_length: types.DryAllowedLength = 2
    dry_penalty_last_n: types.DryLastN = -1
    dry_sequence_breakers: types.DryBreakers = ("\n", ":", '"', "*")
    no_repeat_ngram_size: types.NgramSize = 0
    repetition_detection: types.RepetitionDetection = None
    thinking_token_budget: types.ThinkingBudget = None
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None,
        Meta(description="what to add to the logits of these token ids"),
    ] = None
    allowed_token_ids: Annotated[
        Annotated[tuple[TokenId, ...], Meta(min_length=1)] | None,
        Meta(description="the only token ids to draw"),
    ] = None
    bad_words: Annotated[
        tuple[Text, ...] | None, Meta(description="text whose tokens are never completed")
    ] = ()
    structured_outputs: Annotated[
        StructuredOutputsParams | None,
        Meta(description="a json schema, json_object, regex, choice or grammar"),
    ] = None
    logits_processors: tuple[Any, ...] | None = ()
    seed: Annotated[int | None, Meta(description="makes the draws repeatable")] = None
    logprobs: Annotated[
        BestTokens | None,
        Meta(description="report each token's log-probability, and those of this many best tokens"),
    ] = None
    logprob_token_ids: types.LogprobTokenIds = None
    prompt_logprobs: Annotated[
        BestTokens | None, Meta(description="the same for the prompt's tokens")
    ] = None
    stop: Annotated[
        tuple[Text, ...] | Text | None, Meta(description="text that ends the reply")
    ] = ()
    stop_token_ids: Annotated[
        tuple[TokenId, ...] | None, Meta(description="token ids that end the reply")
    ] = ()
    ignore_eos: Annotated[
        bool, Meta(description="keep going past the model's end-of-sequence tokens")
    ] = False
    include_stop_str_in_output: Annotated[
        bool, Meta(description="keep what stopped the reply in its text")
    ] = False
    skip_special_tokens: Annotated[
        bool, Meta(description="leave special tokens out of the text")
    ] = True
    prediction: types.Prediction = None
    priority: Annotated[int, Meta(description="lower goes first")] = 0
    cache_salt: Annotated[
        Text | None, Meta(description="only requests with the same salt share cached text")
    ] = None

    def __post_init__(self) -> None:
        for name, struct in types.STRUCTS.items():
            if isinstance(value := getattr(self, name), dict):
                given = {str(key): each for key, each in value.items() if each is not None}
                force_setattr(self, name, struct(**given))
        super().__post_init__()

        if self.logprob_token_ids and self.logprobs is None:
            force_setattr(self, "logprobs", 0)
        if isinstance(self.stop, str):
            force_setattr(self, "stop", (self.stop,))
        for name in ("stop", "stop_token_ids", "bad_words", "logits_processors"):
            if getattr(self, name) is None:
                force_setattr(self, name, ())

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}"
            raise InvalidInputError(message, "min_tokens")
        if self.ignore_eos and self.structured_outputs:
            message = "ignore_eos cannot go with structured_outputs, which ends on EOS"
            raise InvalidInputError(message, "ignore_eos")
        for hook in self.logits_processors or ():
            if not callable(hook):
                raise InvalidInputError(
                    f"logits_processors holds {reprlib.repr(hook)}, which is not a Python callable",
                    "logits_processors",
                )

    @property
    def has_penalty(self) -> bool:
        """Whether a token's logit depends on the tokens before it."""
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def has_rules(self) -> bool:
        """Whether an option follows the reply's text."""
        repeats = self.dry_multiplier or self.no_repeat_ngram_size or self.repetition_detection
        return bool(repeats) or self.thinking_token_budget is not None
