"""What the requests of one call have in common, which is made once however many they are."""

from collections.abc import Iterator
from typing import NamedTuple

from ..chat.reply import ReplyPlan
from ..core.sampling.masks import BannedTokens, Masks
from ..core.sampling.params import SamplingParams
from ..core.sampling.penalties import PenaltyEntries
from ..core.sampling.state import SamplingState
from ..errors import InvalidInputError
from ..reply_rules.rules import RuleMaker
from ..structured_output.matching import CompiledGrammar, GrammarMatcher
from ..text.tokenizer import Tokenizer, require_unicode


class Vocabulary(NamedTuple):
    """What a model's files say of the tokens that can be sampled."""

    tokenizer: Tokenizer
    size: int
    eos_token_ids: frozenset[int]
    banned: BannedTokens
    rule_maker: RuleMaker


class CompiledSamplingParams:
    """Sampling parameters with their stop ids, biases, masks and grammar."""

    def __init__(
        self, params: SamplingParams, vocabulary: Vocabulary, grammar: CompiledGrammar | None
    ) -> None:
        """Refuses parameters that allow no first token."""
        self.params = params
        self.stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            self.stop_ids |= vocabulary.eos_token_ids
        self._grammar = grammar
        self._rule_maker = vocabulary.rule_maker if params.has_rules else None
        self._prediction: list[int] = []
        if params.prediction:
            vocabulary.tokenizer.check(params.prediction, "prediction")
            ids = vocabulary.tokenizer.encode(params.prediction, add_special_tokens=False)
            self._prediction = [token for token in ids if token < vocabulary.size]
        self._biases = PenaltyEntries(params) if params.has_penalty or params.logit_bias else None

        runs = [*_bad_words(params, vocabulary.tokenizer), *vocabulary.banned.runs]
        runs += [[token] for token in vocabulary.tokenizer.missing_ids]
        if grammar and params.ignore_eos:  # a grammar cannot go on after one
            runs += [[token] for token in vocabulary.eos_token_ids]
        banned = vocabulary.banned._replace(runs=runs)
        self._masks = None
        if (
            grammar
            or any(banned)
            or params.allowed_token_ids
            or params.min_tokens
            or self._rule_maker
        ):
            self._masks = Masks(params, vocabulary.size, self.stop_ids, banned)
        masks = self._own_masks()
        if masks and (fault := masks.fault([])):
            raise InvalidInputError(fault, "structured_outputs" if grammar else "allowed_token_ids")

    def states(self, prompt: list[int], plan: ReplyPlan | None) -> Iterator[SamplingState]:
        """Yields a state for each of a prompt's `n` choices."""
        penalties = self._biases.for_prompt(prompt) if self._biases else None
        rules = self._rule_maker.rules(self.params, prompt, plan) if self._rule_maker else None
        for choice in range(self.params.n):
            state = SamplingState(self.params, prompt, self._own_masks(), choice, penalties, rules)
            state.prediction = self._prediction
            yield state

    def _own_masks(self) -> Masks | None:
        if self._masks and self._grammar:
            return self._masks.with_grammar(GrammarMatcher(self._grammar))
        return self._masks


def _bad_words(params: SamplingParams, tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the words' ids, both as they are after a space and at the start of a line."""
    spellings: set[str] = set()
    for word in params.bad_words or ():
        require_unicode(word, "bad_words")
        spellings.add(word)
        bare = word.lstrip(" ")
        if bare:
            spellings |= {bare, " " + bare}
    encoded = [tokenizer.encode(text, add_special_tokens=False) for text in spellings]
    return [ids for ids in encoded if ids]
