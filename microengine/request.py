"""One generation in progress: takes its tokens one at a time, and decides when it is over."""

from collections.abc import Callable

from .outputs import CompletionOutput, FinishReason, TokenLogprob
from .sampling.params import SamplingParams
from .sampling.sampler import Sample
from .sampling.state import SamplingState
from .scheduler.sequence import Sequence
from .text.detokenizer import Detokenizer
from .text.tokenizer import Tokenizer

Listener = Callable[[CompletionOutput], None]


class Request(Sequence):
    """Sends its listener a delta for each token, on the thread that runs the step."""

    listener: Listener

    def __init__(
        self,
        prompt_token_ids: list[int],
        params: SamplingParams,
        max_model_len: int,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
    ) -> None:
        max_length = min(max_model_len, len(prompt_token_ids) + (params.max_tokens or max_model_len))
        super().__init__(prompt_token_ids, max_length)
        self.sampling = SamplingState(params, prompt_token_ids)
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(params.stop or ())
        self._eos_token_ids = frozenset() if params.ignore_eos else eos_token_ids
        self._stop_token_ids = frozenset(params.stop_token_ids or ())

    def accept(self, sample: Sample) -> bool:
        """Returns whether the request is over. Stop ids count first, then stop strings, then length."""
        token = sample.token
        if token is None:
            self.fail("the model produced logits that are not finite")
            return True
        self.token_ids.append(token)
        self.sampling.record(token)

        stopped = token in self._eos_token_ids or token in self._stop_token_ids
        full = len(self.token_ids) >= self.max_length
        silent = stopped or token in self._tokenizer.special_tokens
        text = self._detokenizer.push(b"" if silent else self._tokenizer.token_bytes(token), last=stopped or full)
        stop_reason = token if token in self._stop_token_ids else self._detokenizer.matched_stop
        finish_reason: FinishReason | None = "stop" if stopped or stop_reason else "length" if full else None
        self.listener(
            CompletionOutput(
                text=text,
                token_ids=[token],
                logprobs=None if sample.logprob is None else [sample.logprob],
                finish_reason=finish_reason,
                stop_reason=stop_reason,
            )
        )
        return finish_reason is not None

    def fail(self, error: str) -> None:
        text = self._detokenizer.push(b"", last=True)
        logprobs: list[TokenLogprob] | None = None if self.sampling.params.logprobs is None else []
        self.listener(CompletionOutput(text=text, token_ids=[], logprobs=logprobs, finish_reason="error", error=error))
