"""One generation in progress: takes its tokens one at a time, and decides when it is over."""

from collections.abc import Callable
from typing import Any

from microengine_kernels.rows import NO_TOKEN

from ..outputs import CompletionOutput, FinishReason
from ..sampling.rows import Draw
from ..sampling.sampler import Sample, Score
from ..sampling.state import SamplingState
from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer

Listener = Callable[[CompletionOutput], None]


class Request(Sequence):
    """Sends its listener a delta for each token, on the thread that runs the step."""

    listener: Listener

    def __init__(
        self,
        sampling: SamplingState,
        max_model_len: int,
        tokenizer: Tokenizer,
        stop_ids: frozenset[int],
    ) -> None:
        params, prompt = sampling.params, sampling.prompt_token_ids
        max_length = min(max_model_len, len(prompt) + (params.max_tokens or max_model_len))
        if (
            params.max_tokens == 0
        ):  # one token is drawn and dropped, which ends the prompt's step like any other
            max_length = len(prompt) + 1
        super().__init__(prompt, max_length, params.priority, params.cache_salt)
        self._scores_prompt = params.prompt_logprobs is not None and sampling.choice == 0
        if self._scores_prompt:
            self.num_unscored = len(prompt) - 1
        self.sampling = sampling
        self.at_fault = False  # whether its own options made it fail
        self.arrived_at = 0.0
        self.started_at: float | None = None
        self.heard_at: float | None = None  # when its latest delta was observed
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._detokenizer = Detokenizer(params.stop or (), params.include_stop_str_in_output)

    def accept(self, sample: Sample) -> bool:
        """Returns whether the request is over. Stop ids count first, then stop strings, then length."""
        token, sampling, params = sample.token, self.sampling, self.sampling.params
        if params.max_tokens == 0:
            self._end(
                "length", prompt_logprobs=sampling.prompt_logprobs if self._scores_prompt else None
            )
            return True
        if token == NO_TOKEN:
            fault = sampling.error or (sampling.masks and sampling.masks.fault(sampling.output))
            self.at_fault = bool(fault)
            self.fail(fault or "the model produced logits that are not finite")
            return True
        self.token_ids.append(token)
        sampling.record(token)

        stopped, full = token in self._stop_ids, len(self.token_ids) >= self.max_length
        silent = (stopped and not params.include_stop_str_in_output) or (
            params.skip_special_tokens and token in self._tokenizer.special_tokens
        )
        data = b"" if silent else self._tokenizer.token_bytes(token)
        text = self._detokenizer.push(
            data, last=stopped or full, may_stop=len(sampling.output) > params.min_tokens
        )
        stop_reason = (
            token
            if stopped and token in (params.stop_token_ids or ())
            else self._detokenizer.matched_stop
        )
        finish_reason: FinishReason | None = (
            "stop" if stopped or stop_reason else "length" if full else None
        )
        scored = self._scores_prompt and len(sampling.output) == 1
        self.listener(
            CompletionOutput(
                index=sampling.choice,
                text=text,
                token_ids=[token],
                logprobs=None if sample.logprob is None else [sample.logprob],
                prompt_logprobs=sampling.prompt_logprobs if scored else None,
                finish_reason=finish_reason,
                stop_reason=stop_reason,
            )
        )
        return finish_reason is not None

    def fail(self, error: str) -> None:
        self._end("error", error=error)

    def _end(self, reason: FinishReason, **fields: Any) -> None:
        """A last delta with no token."""
        text, index = self._detokenizer.push(b"", last=True), self.sampling.choice
        fields["logprobs"] = None if self.sampling.params.logprobs is None else []
        self.listener(
            CompletionOutput(index=index, text=text, token_ids=[], finish_reason=reason, **fields)
        )


def logit_rows(plan: Plan[Request]) -> tuple[list[Draw], list[Score]]:
    """What the sampler does with each row of a plan's logits, in the order of `Batch.output_rows`."""
    draws: list[Draw] = [
        (span.sequence.sampling, span.tokens_ahead[: at + 1 - len(span.sequence.token_ids)])
        for span in plan
        for at in span.drawn
    ]
    scores = [
        (span.sequence.sampling, span.sequence.token_ids[at + 1])
        for span in plan
        for at in span.scored
    ]
    return draws, scores
