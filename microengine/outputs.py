"""What the engine returns."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, NotRequired, TypedDict

import msgspec

FinishReason = Literal["stop", "length", "error", "tool_calls", "repetition"]


class TokenLogprob(msgspec.Struct, frozen=True):
    """A token's log-probability under the raw logits."""

    token_id: int
    logprob: float
    top_logprobs: dict[int, float]  # of the best ids, best first, and then any that were named


class ToolCall(msgspec.Struct, frozen=True, kw_only=True):
    """A call that the model made, or in a stream the part of its arguments that is new."""

    index: int  # which of the reply's calls this is
    name: str
    arguments: str  # a JSON object, or the beginning of one if the call broke off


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
    reasoning: str = ""  # in a reply to messages, what the model thought before `text`
    tool_calls: tuple[ToolCall, ...] = ()


class RequestOutput(msgspec.Struct, frozen=True, kw_only=True):
    """A prompt and its replies."""

    prompt: str | None  # None when it was given as ids or as messages
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprob | None] | None = None
    outputs: list[CompletionOutput]  # one for each of the `n` choices


class DiskCacheStats(TypedDict):
    hit_tokens: int  # that were loaded, and so not computed
    read_bytes: int
    read_seconds: float
    written_bytes: int
    write_seconds: float


class EngineStats(TypedDict):
    """What an engine has done since it started, and how full its KV cache is."""

    steps: dict[str, int]  # by attention state
    preemptions: int
    cached_tokens: int
    draft_tokens: int
    accepted_tokens: int
    free_blocks: int
    total_blocks: int
    disk_cache: NotRequired[DiskCacheStats]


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
        reasoning="".join([delta.reasoning for delta in deltas]),
        tool_calls=join_calls(call for delta in deltas for call in delta.tool_calls),
    )


def join_calls(parts: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    """Joins the parts of each call."""
    calls = []
    for (index, name), run in itertools.groupby(parts, key=lambda part: (part.index, part.name)):
        arguments = "".join([part.arguments for part in run])
        calls.append(ToolCall(index=index, name=name, arguments=arguments))
    return tuple(calls)
