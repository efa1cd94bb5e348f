"""Follows one reply through its grammar, and has its masks made ahead of the step."""

import functools
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy
from llguidance import LLMatcher

from ..core.sampling.masks import Mask
from ..text.tokenizer import Tokenizer
from .executor import MaskExecutor

_MOST_FORCED = 16  # tokens that are found at a time
_MOST_ALLOWED = 4096  # a mask that allows more tokens leaves a choice


class CompiledGrammar(NamedTuple):
    """A grammar at its start. All the replies of a call share it."""

    matcher: LLMatcher
    first_mask: Mask
    can_roll_back: bool
    executor: MaskExecutor
    tokenizer: Tokenizer


class GrammarMatcher:
    """One reply's place in its grammar. Only the step's thread uses it."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._compiled = compiled
        self._tokens: list[int] = []
        self._matcher = MatcherState(compiled, self._tokens)
        self._masks: dict[tuple[int, ...], Mask] = {(): compiled.first_mask}  # by the drafts before
        self._next: Future[list[Mask]] | None = None
        self._forced: list[int] = []

    @property
    def is_slow(self) -> bool:
        return self._compiled.executor.is_slow

    def close(self) -> None:
        if self._next:
            self._next.cancel()

    def record(self, token: int) -> None:
        self._tokens.append(token)
        self._next = None
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        masks = self._masks.items()
        self._masks = {drafts[1:]: mask for drafts, mask in masks if drafts[:1] == (token,)}

    def start_next_mask(self) -> Future[list[Mask]] | None:
        """Starts on the next token's mask. Returns None if that has been made already."""
        if () not in self._masks and self._next is None:
            self._next = self._submit([()])
        return self._next

    def prepare(self, drafts: Sequence[int], deadline: float) -> bool:
        """Makes the mask after each draft, and returns whether they came by `time.monotonic`."""
        prefixes = [tuple(drafts[: index + 1]) for index in range(len(drafts))]
        missing = [prefix for prefix in prefixes if prefix not in self._masks]
        if not missing:
            return True
        if self.is_slow or time.monotonic() > deadline:
            return False
        future = self._submit(missing)
        if wait([future], deadline - time.monotonic()).not_done:
            future.cancel()
            return False
        self._masks.update(zip(missing, future.result(), strict=True))
        return True

    def mask(self, drafts: Sequence[int]) -> Mask:
        """Returns the mask for the token after `drafts`, and waits for it if it is not made."""
        key = tuple(drafts)
        if key not in self._masks:
            future = self._next if self._next and not key else self._submit([key])
            (self._masks[key],) = future.result()
        return self._masks[key]

    def forced_tokens(self, deadline: float) -> Sequence[int]:
        if (
            self._forced
            or self.is_slow
            or not (() in self._masks or (self._next and self._next.done()))
        ):
            return self._forced
        if (first := _forced_token(self.mask(()), self._compiled.tokenizer)) is None:
            return ()
        job = functools.partial(self._matcher.forced_run, len(self._tokens), first)
        future = self._compiled.executor.submit(job)
        if not wait([future], deadline - time.monotonic()).not_done:
            self._forced, masks = future.result()
            self._masks.update(masks)
        return self._forced

    def _submit(self, runs: list[tuple[int, ...]]) -> Future[list[Mask]]:
        job = functools.partial(self._matcher.masks, len(self._tokens), runs)
        return self._compiled.executor.submit(job)


class MatcherState:
    """One reply's copy of llguidance's state. Only the executor uses it."""

    def __init__(self, compiled: CompiledGrammar, tokens: list[int]) -> None:
        self._compiled = compiled
        self._tokens = tokens
        self._num_consumed = 0
        self._own: LLMatcher | None = None  # a copy can take megabytes, so it waits until needed

    def masks(self, num_tokens: int, runs: list[tuple[int, ...]]) -> list[Mask]:
        """Returns the mask after the reply's first `num_tokens`, and then each run of drafts."""
        if self._own is None:
            self._own = self._compiled.matcher.deep_copy()
        for token in self._tokens[self._num_consumed : num_tokens]:
            self._own.consume_token(token)
        self._num_consumed = num_tokens
        return [self._mask_after(self._own, drafts) for drafts in runs]

    def forced_run(
        self, num_tokens: int, first: int
    ) -> tuple[list[int], dict[tuple[int, ...], Mask]]:
        """Returns the usual tokens of the text that is forced, and the masks that it passed."""
        tokenizer = self._compiled.tokenizer
        run: tuple[int, ...] = ()
        masks = {}
        token: int | None = first
        while token is not None and len(run) < _MOST_FORCED:
            run += (token,)
            (masks[run],) = self.masks(num_tokens, [run])
            token = _forced_token(masks[run], tokenizer)
        text = b"".join(map(tokenizer.token_bytes, run))
        usual = tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)
        return usual if b"".join(map(tokenizer.token_bytes, usual)) == text else list(run), masks

    def _mask_after(self, matcher: LLMatcher, drafts: tuple[int, ...]) -> Mask:
        """An illegal draft is never accepted, so the mask after one does not matter."""
        can_roll_back = self._compiled.can_roll_back
        if drafts and not can_roll_back:
            matcher = matcher.deep_copy()
        taken = matcher.try_consume_tokens(list(drafts)) if drafts else 0
        size = len(self._compiled.first_mask.bits)
        bits = matcher.compute_bitmask()[:size]
        if taken and can_roll_back:
            matcher.rollback(taken)
        if matcher.is_error():
            return Mask(bytes(size), " ".join(matcher.get_error().split())[:300])
        return Mask(bits)


def _forced_token(mask: Mask, tokenizer: Tokenizer) -> int | None:
    """Returns the longest token that every allowed token either begins or continues."""
    if int.from_bytes(mask.bits).bit_count() > _MOST_ALLOWED:
        return None
    flags = numpy.unpackbits(numpy.frombuffer(mask.bits, numpy.uint8), bitorder="little")
    token_of = {
        tokenizer.token_bytes(each): each for each in flags.view(bool).nonzero()[0].tolist()
    }
    if len(token_of) == 1 and tokenizer.special_tokens.keys() >= set(token_of.values()):
        return None  # no row is needed after the end of a reply
    # In sorted order a text's beginnings come first, and the last continues it only if all do.
    texts = sorted(token_of)
    shared = itertools.takewhile(lambda text: texts[-1].startswith(text), texts)
    return token_of.get(max(shared, default=b""))
