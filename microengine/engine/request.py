"""One reply in progress. It takes its tokens one at a time, and decides when it is over."""

from collections.abc import Callable

from microengine_kernels.rows import NO_TOKEN

from ..chat.reply import Parts, ReplyReader
from ..outputs import CompletionOutput, FinishReason, TokenLogprob, ToolCall
from ..sampling.sampler import Sample
from ..sampling.state import SamplingState
from ..scheduler.sequence import Media
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from ..worker.sequence import SampledSequence

Listener = Callable[[CompletionOutput], None]


class Request(SampledSequence):
    """A sequence that sends its listener a delta for each token, on the thread of the step."""

    listener: Listener  # given when the request is submitted

    def __init__(
        self,
        sampling: SamplingState,
        max_model_len: int,
        tokenizer: Tokenizer,
        stop_ids: frozenset[int],
        media: Media | None = None,
        reader: ReplyReader | None = None,
    ) -> None:
        """Without a `reader`, the reply is all text: it holds no reasoning or tool calls."""
        params = sampling.params
        prompt_length = len(sampling.prompt_token_ids)
        if params.max_tokens is None:
            max_length = max_model_len
        elif params.max_tokens == 0:
            # One token is drawn and dropped, which ends the prompt's step like any other.
            max_length = prompt_length + 1
        else:
            max_length = min(max_model_len, prompt_length + params.max_tokens)
        super().__init__(sampling, max_length, media)

        self._scores_prompt = params.prompt_logprobs is not None and sampling.choice == 0
        if self._scores_prompt:
            self.num_unscored = prompt_length - 1
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._detokenizer = Detokenizer(params.stop or (), params.include_stop_str_in_output)

        self.reader = reader
        self.adapter: object = None  # which stays loaded while a request refers to it
        self.call: object = None  # the same for the requests of one client's call
        self.is_bulk = False  # whether that call has so many that this one must make room
        self.at_fault = False  # whether its own options made it fail
        self.on_finish: Callable[[], None] | None = None  # before its blocks can be reused
        self.arrived_at = 0.0
        self.started_at: float | None = None

    def accept(self, sample: Sample) -> bool:
        """Takes the next token, and returns whether the reply is over.

        Stop ids count first, then stop strings, then length.
        """
        sampling = self.sampling
        params = sampling.params
        token = sample.token
        if params.max_tokens == 0:
            self._end("length", prompt_logprobs=self._prompt_logprobs())
            return True
        if token == NO_TOKEN:
            self._fail_to_draw()
            return True
        self.token_ids.append(token)
        sampling.record(token)

        is_stop = token in self._stop_ids
        is_full = len(self.token_ids) >= self.max_length
        data = self._tokenizer.token_bytes(token)
        if is_stop and not params.include_stop_str_in_output:
            data = b""
        num_generated = len(sampling.output)
        last = is_stop or is_full
        may_stop = num_generated > params.min_tokens
        reasoning = ""
        calls: tuple[ToolCall, ...] = ()
        if self.reader:
            reasoning, text, calls = self.reader.push(
                token, data, self._detokenizer, last=last, may_stop=may_stop
            )
        else:
            is_skipped = params.skip_special_tokens and token in self._tokenizer.special_tokens
            if is_skipped and not self._detokenizer.skip(data):
                data = b""
            text = self._detokenizer.push(data, last=last, may_stop=may_stop)

        stop_reason: str | int | None = self._detokenizer.matched_stop
        if is_stop and token in (params.stop_token_ids or ()):
            stop_reason = token
        finish_reason: FinishReason | None = None
        if is_stop or stop_reason:
            finish_reason = "tool_calls" if self.reader and self.reader.ends_in_calls else "stop"
        elif is_full:
            finish_reason = "length"
        elif sampling.grammar:
            self.awaited = sampling.grammar.begin_next()

        self.listener(
            CompletionOutput(
                index=sampling.choice,
                text=text,
                token_ids=[token],
                logprobs=None if sample.logprob is None else [sample.logprob],
                prompt_logprobs=self._prompt_logprobs() if num_generated == 1 else None,
                finish_reason=finish_reason,
                stop_reason=stop_reason,
                reasoning=reasoning,
                tool_calls=calls,
            )
        )
        return finish_reason is not None

    def fail(self, error: str) -> None:
        """Tells the listener that the reply ends here, and why."""
        self._end("error", error=error)

    def _fail_to_draw(self) -> None:
        sampling = self.sampling
        fault = sampling.error
        if fault is None and sampling.masks is not None:
            fault = sampling.masks.fault(sampling.output)
        self.at_fault = fault is not None
        self.fail(fault or "the model produced logits that are not finite")

    def _prompt_logprobs(self) -> list[TokenLogprob | None] | None:
        return self.sampling.prompt_logprobs if self._scores_prompt else None

    def _end(
        self,
        reason: FinishReason,
        prompt_logprobs: list[TokenLogprob | None] | None = None,
        error: str | None = None,
    ) -> None:
        """Sends a last delta that has no token."""
        if self.reader:
            rest = self.reader.push(NO_TOKEN, b"", self._detokenizer, last=True, may_stop=True)
        else:
            rest = Parts("", self._detokenizer.push(b"", last=True), ())
        self.listener(
            CompletionOutput(
                index=self.sampling.choice,
                text=rest.text,
                reasoning=rest.reasoning,
                tool_calls=rest.calls,
                token_ids=[],
                logprobs=None if self.sampling.params.logprobs is None else [],
                prompt_logprobs=prompt_logprobs,
                finish_reason=reason,
                error=error,
            )
        )
