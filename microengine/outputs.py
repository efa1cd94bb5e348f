"""What the engine returns."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import msgspec

FinishReason = Literal["stop", "length", "error"]


class TokenLogprob(msgspec.Struct, frozen=True):
    """A token's log-probability under the raw logits."""

    token_id: int
    logprob: float
    top_logprobs: dict[int, float]  # of the best ids, best first


class CompletionOutput(msgspec.Struct, frozen=True, kw_only=True):
    """A whole reply, or in a stream the part that is new, which is called a delta."""

    index: int = 0  # which of the `n` choices this is
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None  # in a stream, only in the first delta
    finish_reason: FinishReason | None = None  # in a stream, only in the last delta
    stop_reason: str | int | None = None  # the entry of `stop` or `stop_token_ids` that ended it
    error: str | None = None  # the cause, when `finish_reason` is "error"


class RequestOutput(msgspec.Struct, frozen=True, kw_only=True):
    """A prompt and its replies."""

    prompt: str | None  # None when it was given as ids or as messages
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprob | None] | None = None
    outputs: list[CompletionOutput]  # one for each of the `n` choices


class EngineStats(TypedDict):
    """What an engine has done since it started, and how full its KV cache is."""

    steps: dict[str, int]  # by attention state
    preemptions: int
    cached_tokens: int
    draft_tokens: int
    accepted_tokens: int
    free_blocks: int
    total_blocks: int


def join_deltas(deltas: Sequence[CompletionOutput]) -> CompletionOutput:
    """Returns the whole reply that one choice's deltas add up to."""
    last = deltas[-1]
    logprobs = None
    if last.logprobs is not None:
        logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    return msgspec.structs.replace(
        last,
        text="".join([delta.text for delta in deltas]),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=logprobs,
        prompt_logprobs=deltas[0].prompt_logprobs,
    )
