"""Turns one request's tokens into deltas: text, reasoning and tool calls, up to a stop string."""

import codecs

from microengine_kernels.rows import NO_TOKEN

from ..chat.reply import ReplyReader
from ..core.sampling.sampler import Sample
from ..core.sampling.state import SamplingState
from ..outputs import CompletionOutput, FinishReason, ToolCall
from ..text.stop_strings import StopStrings
from ..text.tokenizer import Tokenizer

_Parts = tuple[str, str, tuple[ToolCall, ...]]  # reasoning, text and calls


class TextOutputProcessor:
    """The `OutputProcessor` of every request that a user makes."""

    def __init__(
        self, sampling: SamplingState, tokenizer: Tokenizer, reader: ReplyReader | None
    ) -> None:
        """Without a `reader`, the reply is all text: it holds no reasoning or tool calls."""
        params = sampling.params
        self.num_reasoning_tokens = 0
        self._sampling = sampling
        self._tokenizer = tokenizer
        self._reader = reader
        self._skipped = tokenizer.special_tokens if params.skip_special_tokens else {}
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)

    def process(self, sample: Sample, is_stop: bool, is_full: bool) -> CompletionOutput:
        """Stop ids count first, then stop strings, then length, then a loop."""
        sampling = self._sampling
        params = sampling.params
        token = sample.token
        data = self._tokenizer.token_bytes(token)
        if is_stop and not params.include_stop_str_in_output:
            data = b""
        num_generated = len(sampling.output)
        may_stop = num_generated > params.min_tokens
        loops = may_stop and sampling.rules is not None and sampling.rules.is_looping
        reasoning, text, calls = self._split(token, data, is_stop or is_full or loops, may_stop)

        stop_reason: str | int | None = self._stops.matched_stop
        if is_stop and token in (params.stop_token_ids or ()):
            stop_reason = token
        finish_reason: FinishReason | None = None
        if is_stop or stop_reason:
            finish_reason = "tool_calls" if self._reader and self._reader.ends_in_calls else "stop"
        elif is_full:
            finish_reason = "length"
        elif loops:
            finish_reason, stop_reason = "repetition", "repetition_detected"
        return CompletionOutput(
            index=sampling.choice,
            text=text,
            token_ids=[token],
            logprobs=None if sample.logprob is None else [sample.logprob],
            prompt_logprobs=sampling.prompt_logprobs if num_generated == 1 else None,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            reasoning=reasoning,
            tool_calls=calls,
        )

    def flush(self) -> CompletionOutput:
        reasoning, text, calls = self._split(NO_TOKEN, b"", last=True, may_stop=True)
        return CompletionOutput(
            index=self._sampling.choice,
            text=text,
            token_ids=[],
            logprobs=None if self._sampling.params.logprobs is None else [],
            finish_reason="length",
            reasoning=reasoning,
            tool_calls=calls,
        )

    def _split(self, token: int, data: bytes, last: bool, may_stop: bool) -> _Parts:
        reader = self._reader
        if token in self._skipped:
            is_needed = reader.skip(token, data, self._stops) if reader else self._stops.skip(data)
            data = data if is_needed else b""
        text = self._decode(data, last)
        if reader is None:
            return "", self._stops.push(text, last, may_stop), ()
        parts = reader.push(text, self._stops, last, may_stop)
        self.num_reasoning_tokens += reader.is_thinking
        return parts
