"""Puts a request's rules together, as the sampler's `ReplyRules`."""

import math
from collections.abc import Sequence

import numpy

from ..chat.forms import REASONING_FORMATS
from ..chat.reply import ReplyPlan
from ..core.sampling.params import SamplingParams
from ..text.tokenizer import Tokenizer
from .breakers import Breakers
from .loops import Loops
from .repeats import Repeats
from .thoughts import Closer, Thought

_PROMPT_ENDING = 16  # tokens, which hold a thought's marker and the whitespace after it
_KEPT_BREAKERS = 8  # sets of them


class RuleMaker:
    """Makes the rules of prompts. Without a tokenizer, there are no breakers and no thoughts."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._breakers: dict[tuple[str, ...], Breakers] = {}  # each takes a scan of the vocabulary

    def rules(
        self, params: SamplingParams, prompt: Sequence[int], plan: ReplyPlan | None
    ) -> "Rules":
        """All the choices of a prompt share the result."""
        breakers = self._breakers_for(params) if params.dry_multiplier else None
        repeats = Repeats.of(prompt, breakers) if breakers or params.no_repeat_ngram_size else None
        detection = params.repetition_detection
        loops = Loops.of(detection) if detection and detection.max_pattern_size else None
        budget = params.thinking_token_budget
        thought = None
        if self._tokenizer and (loops or budget is not None):
            thought = _first_thought(self._tokenizer, prompt, plan, budget)
        return Rules((params, self._tokenizer, breakers, loops), repeats, loops, thought)

    def _breakers_for(self, params: SamplingParams) -> Breakers:
        texts = params.dry_sequence_breakers
        breakers = self._breakers.get(texts) or Breakers(texts, self._tokenizer, self._vocab_size)
        # A new dict, since other threads may be reading the old one.
        self._breakers = dict([*self._breakers.items(), (texts, breakers)][-_KEPT_BREAKERS:])
        return breakers


def _first_thought(
    tokenizer: Tokenizer, prompt: Sequence[int], plan: ReplyPlan | None, budget: int | None
) -> Thought:
    """A plain prompt does not say how its model thinks, so any known way counts."""
    forms = list(filter(None, [plan.thought])) if plan else REASONING_FORMATS
    closers = [Closer.of(form, tokenizer, plan is None or bool(plan.tools)) for form in forms]
    thought = Thought(math.inf if budget is None or budget < 0 else budget)
    ending = b"".join(map(tokenizer.token_bytes, prompt[-_PROMPT_ENDING:])).rstrip()
    for closer in closers:
        if plan.is_thinking if plan else ending.endswith(closer.opening):
            return thought._replace(inside=closer).within_budget()
    return thought._replace(awaited=[(closer.opening, closer) for closer in closers])


class Rules:
    """Implements `ReplyRules`."""

    def __init__(
        self,
        fixed: tuple[SamplingParams, Tokenizer | None, Breakers | None, Loops | None],
        repeats: Repeats | None,
        loops: Loops | None,
        thought: Thought | None,
    ) -> None:
        self._fixed = fixed
        self._repeats = repeats
        self._loops = loops
        self._thought = thought
        self._next: tuple[int, Rules] | None = None  # the latest, which a draft's rows all ask for
        self.forced_token = thought.forced[0] if thought and thought.forced else None
        self.is_looping = bool(loops and loops.is_found)

    def after(self, tokens: Sequence[int]) -> "Rules":
        rules = self
        for token in tokens:
            if rules._next is None or rules._next[0] != token:
                rules._next = token, rules._after_one(token)
            rules = rules._next[1]
        return rules

    def subtractions(self) -> numpy.ndarray:
        params, _, breakers, _ = self._fixed
        amounts: dict[int, float] = {}
        if self._repeats and breakers:
            tokens, penalties = self._repeats.dry_penalties(params, breakers)
            amounts.update(zip(tokens.tolist(), penalties.tolist(), strict=True))
        if self._repeats and params.no_repeat_ngram_size:
            banned = self._repeats.completing(params.no_repeat_ngram_size)
            amounts.update(dict.fromkeys(banned.tolist(), math.inf))
        bits = numpy.array(list(amounts.values()), numpy.float32).view(numpy.int32)
        return numpy.stack([numpy.array(list(amounts), numpy.int32), bits], axis=1)

    def _after_one(self, token: int) -> "Rules":
        _, tokenizer, breakers, no_loops = self._fixed
        repeats = self._repeats and self._repeats.after(token, breakers)
        loops = self._loops and self._loops.after(token)
        thought = self._thought
        if thought and tokenizer:
            thought = thought.after(token, tokenizer.token_bytes(token))
            if loops and loops.is_found and thought.inside:  # the reply goes on after it
                thought = thought.closed()
                loops = no_loops
        return Rules(self._fixed, repeats, loops, thought)
