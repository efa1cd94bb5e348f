"""One reply in progress. It takes its tokens one at a time, and decides when it is over."""

import contextlib
import logging
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from microengine_kernels.rows import NO_TOKEN

from ..errors import InvalidInputError, RequestFailedError, describe
from ..outputs import CompletionOutput
from .sampling.sampler import Sample
from .sampling.state import SamplingState
from .scheduler.sequence import Media, Sequence

_log = logging.getLogger(__name__)


class OutputProcessor(Protocol):
    """Turns one request's tokens into deltas. If it raises, that request fails alone."""

    num_reasoning_tokens: int

    def process(self, sample: Sample, is_stop: bool, is_full: bool) -> CompletionOutput:
        """Returns a token's delta. A `finish_reason` ends the reply, as a stop string does."""

    def flush(self) -> CompletionOutput:
        """Returns a last delta that has no token, with any text that was held back."""


class Request(Sequence):
    """A sequence that sends its listener a delta for each token, on the thread of the step."""

    listener: Callable[[CompletionOutput], None]  # given before the request is submitted

    def __init__(
        self,
        sampling: SamplingState,
        max_model_len: int,
        stop_ids: frozenset[int],
        output: OutputProcessor,
        media: Media | None = None,
    ) -> None:
        params = sampling.params
        prompt = sampling.prompt_token_ids
        max_length = max_model_len
        if params.max_tokens is not None:
            # With 0, one token is sampled and dropped, which ends the prefill like any other.
            max_length = len(prompt) + max(1, min(params.max_tokens, max_model_len - len(prompt)))
        super().__init__(prompt, max_length, params.priority, params.cache_salt, media)
        if sampling.prompt_logprobs:
            self.num_unscored = len(prompt) - 1

        self.sampling = sampling
        self.output = output
        self._stop_ids = stop_ids
        self.error: Exception | None = None  # why it failed
        self.adapter: object = None  # which stays loaded while a request refers to it
        self.kv_transfer: object = None  # what the `KVConnector` is to do for it
        self.has_loaded_kv = False  # whether that has been asked to load its prompt
        self.on_finish: Callable[[], object] | None = None
        self.arrived_at = 0.0
        self.started_at: float | None = None

    def accept(self, sample: Sample) -> bool:
        """Takes the next token, and returns whether the reply is over."""
        sampling = self.sampling
        token = sample.token
        try:
            if sampling.params.max_tokens == 0:
                delta = replace(self.output.flush(), prompt_logprobs=sampling.prompt_logprobs)
            elif token == NO_TOKEN:
                self.fail(self._sampling_error())
                return True
            else:
                self.token_ids.append(token)
                sampling.record(token)
                is_full = len(self.token_ids) >= self.max_length
                delta = self.output.process(sample, token in self._stop_ids, is_full)
                if sampling.grammar and not delta.finish_reason:
                    self.blocked_on = sampling.grammar.start_next_mask()
        except Exception as error:
            _log.exception("a request failed")
            self.fail(RequestFailedError(describe(error)))
            return True
        self.listener(delta)
        return delta.finish_reason is not None

    def is_late(self, drafts: tuple[int, ...], deadline: float) -> bool:
        """Returns whether its next masks are missing at `time.monotonic`'s deadline."""
        mask = self.blocked_on
        if self.finished or not self.sampling.grammar:
            return False
        is_ready = mask is None or (mask.done() and not mask.exception())
        is_late = not (is_ready and self.sampling.can_follow(drafts, deadline))
        self.sampling.has_late_masks |= is_late
        return is_late

    def fail(self, error: Exception) -> None:
        """Tells the listener that the reply ends here, and why."""
        self.error = error
        delta = CompletionOutput(index=self.sampling.choice, text="", token_ids=[])
        with contextlib.suppress(Exception):  # the processor may be what failed
            delta = self.output.flush()
        self.listener(replace(delta, finish_reason="error", error=str(error)))

    def _sampling_error(self) -> Exception:
        sampling = self.sampling
        fault = sampling.error
        if fault is None and sampling.masks is not None:
            fault = sampling.masks.fault(sampling.output)
        if fault is None and sampling.params.no_repeat_ngram_size:
            fault = "no_repeat_ngram_size leaves no token, or the model's logits are not finite"
        if fault:
            return InvalidInputError(fault)
        return RequestFailedError("the model produced logits that are not finite")
