"""The account of what one call takes of the server's memory, beyond the KV cache."""

from collections.abc import Sequence

from ...core.sampling.params import SamplingParams
from ...errors import InvalidInputError

_MIB = 1 << 20
_ORDINARY_SHARE = 1 / 16  # of the limit

# These are in bytes. bench.server.neighbours shows what calls really take.
_CHOICE = 4096
_PROMPT_TOKEN = 40  # an int object, and its place in a list
_PROMPT_TOKEN_COPY = 12  # for each choice
_REPLY_TOKEN = 64
_ID_WRITTEN = 24  # its JSON, and the copies on the way to the socket
_LOGPROB_HELD = 100
_LOGPROB_WRITTEN = 150  # likewise
_PENALTY = 48  # an entry of one choice, on the host and in the sampler's table
_REPEAT = 8  # a token of one choice's text, and the length of the repeat that ends there
_PATTERN = 24  # one size of pattern that one choice looks for
_PREDICTED = 12  # a character of a prediction, for one choice
_GRAMMAR = 256 * 1024  # one running choice's copy


class Cost:
    """Refuses a call that is sure to pass `limit` bytes, before any of its work is done.

    Most replies end long before `max_tokens`, so the rest of a reply is counted as it comes.
    """

    def __init__(
        self,
        prompt_lengths: Sequence[int],
        params: SamplingParams,
        *,
        has_grammar: bool,
        streamed: bool,
        returns_ids: bool,
        max_num_seqs: int,
        limit: float,
    ) -> None:
        self.limit = limit
        self.has_grammar = has_grammar
        self._token_bytes = _REPLY_TOKEN + (_ID_WRITTEN if returns_ids else 0)
        if params.logprobs is not None:
            num_entries = params.logprobs + 1 + len(params.logprob_token_ids or ())
            self._token_bytes += num_entries * (_LOGPROB_HELD + _LOGPROB_WRITTEN)

        num_choices = len(prompt_lengths) * params.n
        prompt_tokens = sum(prompt_lengths)
        items = {
            "prompt": prompt_tokens * _PROMPT_TOKEN,
            "n": num_choices * _CHOICE + params.n * prompt_tokens * _PROMPT_TOKEN_COPY,
        }
        if returns_ids:
            items["return_token_ids"] = params.n * prompt_tokens * _ID_WRITTEN
        if params.prompt_logprobs is not None:
            entries = prompt_tokens * (params.prompt_logprobs + 1)
            items["prompt_logprobs"] = entries * (_LOGPROB_HELD + params.n * _LOGPROB_WRITTEN)
        if params.logit_bias:
            copies = num_choices if params.has_penalty else 1
            items["logit_bias"] = copies * len(params.logit_bias) * _PENALTY
        if params.repetition_penalty != 1:
            # About one token in four of a long prompt is new to it.
            items["repetition_penalty"] = params.n * prompt_tokens // 4 * _PENALTY
        if params.dry_multiplier or params.no_repeat_ngram_size:
            name = "dry_multiplier" if params.dry_multiplier else "no_repeat_ngram_size"
            items[name] = params.n * prompt_tokens * _REPEAT
        if detection := params.repetition_detection:
            items["repetition_detection"] = num_choices * detection.max_pattern_size * _PATTERN
        if params.prediction:
            items["prediction"] = num_choices * len(params.prediction) * _PREDICTED
        if has_grammar:
            items["structured_outputs"] = min(num_choices, max_num_seqs) * _GRAMMAR

        self._fixed_bytes = sum(items.values())
        sure_tokens = params.min_tokens
        if params.ignore_eos and not (params.stop or params.stop_token_ids):
            sure_tokens = max(sure_tokens, params.max_tokens or 0)
        self._reply_field = "max_tokens" if params.logprobs is None else "logprobs"
        if not streamed:
            items[self._reply_field] = num_choices * sure_tokens * self._token_bytes

        self.sure_bytes = sum(items.values())
        self._most_bytes = self.sure_bytes
        if self.sure_bytes > limit:
            largest = max(items, key=items.__getitem__)
            raise InvalidInputError(
                f"this call would take {self.sure_bytes / _MIB:,.0f} MiB, most of it for "
                f"{largest}, and {self._advice()}",
                largest,
            )

    @property
    def is_high(self) -> bool:
        """Whether the call has taken more than ordinary ones do, or is sure to."""
        return self._most_bytes > _ORDINARY_SHARE * self.limit

    def check_held(self, num_tokens: int) -> None:
        """Refuses to go on once the tokens that have not been sent have passed the limit."""
        held_bytes = self._fixed_bytes + num_tokens * self._token_bytes
        self._most_bytes = max(self._most_bytes, held_bytes)
        if held_bytes > self.limit:
            message = f"the replies have grown to {num_tokens:,} tokens, and {self._advice()}"
            raise InvalidInputError(message, self._reply_field)

    def _advice(self) -> str:
        return (
            f"max_request_bytes allows {self.limit / _MIB:,.0f} MiB: "
            "ask for fewer prompts, choices or logprobs at a time"
        )
