"""What the requests of one call have in common, which is made once however many they are."""

import json
from collections.abc import Collection

from ..chat.reply import ReplyPlan
from ..errors import InvalidInputError
from ..sampling.grammar import GrammarCompiler, grammar_of
from ..sampling.masks import BannedTokens, Masks
from ..sampling.matching import Compiled, Grammar
from ..sampling.params import SamplingParams
from ..sampling.penalties import PenaltyEntries
from ..sampling.state import SamplingState
from ..text.tokenizer import Tokenizer, require_unicode


class Recipe:
    """Sampling parameters with their stop ids, biases, masks and compiled grammar."""

    def __init__(
        self,
        params: SamplingParams,
        plan: ReplyPlan | None,
        tokenizer: Tokenizer,
        grammars: GrammarCompiler,
        eos_token_ids: Collection[int],
        suppressed: BannedTokens,
    ) -> None:
        """Refuses parameters that allow no first token. `plan` is that of a chat's replies."""
        self.params = params
        self.stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            self.stop_ids = self.stop_ids.union(eos_token_ids)
        self._biases = PenaltyEntries.of(params)
        self._grammar = _compile(params, plan, grammars)

        has_grammar = self._grammar is not None
        banned = [*_bad_words(params, tokenizer), *suppressed.runs]
        banned += [[token] for token in tokenizer.missing_ids]
        if has_grammar and params.ignore_eos:  # a grammar cannot go on after one
            banned += [[token] for token in eos_token_ids]
        self._masks = Masks.of(
            params, grammars.size, self.stop_ids, banned, has_grammar, suppressed.at_start
        )
        masks = self._own_masks()
        if masks and (fault := masks.fault([])):
            param = "structured_outputs" if has_grammar else "allowed_token_ids"
            raise InvalidInputError(fault, param)

    def states(self, prompt_token_ids: list[int]) -> list[SamplingState]:
        """Returns a state for each of a prompt's `n` choices."""
        penalties = self._biases.for_prompt(prompt_token_ids) if self._biases else None
        return [
            SamplingState(self.params, prompt_token_ids, self._own_masks(), choice, penalties)
            for choice in range(self.params.n)
        ]

    def _own_masks(self) -> Masks | None:
        if self._masks and self._grammar:
            return self._masks.with_grammar(Grammar(self._grammar))
        return self._masks


def _compile(
    params: SamplingParams, plan: ReplyPlan | None, grammars: GrammarCompiler
) -> Compiled | None:
    answer = grammar_of(params.structured_outputs) if params.structured_outputs else None
    if plan and plan.needs_grammar(params):
        if params.ignore_eos and plan.enforces_calls:
            message = "ignore_eos cannot go with an enforced call, which ends on EOS"
            raise InvalidInputError(message, "ignore_eos")
        param = "structured_outputs" if answer else "tools"
        return grammars.compile(plan.grammar(params, answer), plan.marker_ids, param)
    return grammars.compile(json.dumps({"grammars": [answer]})) if answer else None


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
