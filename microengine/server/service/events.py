"""What comes out of the core: events, and the count of tokens used."""

from collections.abc import Sequence

import msgspec

from ...outputs import FinishReason, TokenLogprob, ToolCall


class Event(msgspec.Struct, kw_only=True, gc=False):
    """What is new in one choice: reasoning, text, tool calls, logprobs, or its end.

    A stream has at most one event for each token, so that a token costs one object. A reply that
    is not streamed has one event for each choice, which holds all of it.
    """

    choice: int  # counted through all the prompts
    reasoning: str = ""
    text: str
    tool_calls: Sequence[ToolCall] = ()  # in a stream, each holds a part of its arguments
    token_ids: list[int] | None = None  # only if the spec `returns_ids`
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob | None] | None  # only in a choice's first event
    finish_reason: FinishReason | None  # only in its last
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it

    def is_only_text(self) -> bool:
        """Whether the event holds text and nothing else, as most in a stream do."""
        return (
            self.finish_reason is None
            and self.token_ids is None
            and self.logprobs is None
            and self.prompt_logprobs is None
            and not self.reasoning
            and not self.tool_calls
        )


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens that a generation has used so far. A prompt counts once, whatever `n` is."""

    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the prefix cache
    completion_tokens: int
    reasoning_tokens: int  # the completion tokens that were reasoning
    predicted: tuple[int, int] | None  # how many predicted tokens the replies had, and lacked
