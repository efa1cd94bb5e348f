"""Drafts what earlier replies said, as jobs and agents say much the same again and again."""

from collections.abc import Sequence

from ..core.request import Request
from .copying import GRAM_SIZES, Copier, CopyingDrafter
from .drafter import Acceptance, DrafterInputs

MOST_TOKENS = 1 << 16  # in the table, of all replies together
_MOST_OF_A_REPLY = 1 << 11
_SIZES = GRAM_SIZES[:2]  # one token says too little of another reply

_Place = tuple[Sequence[int], int]


class _Table:
    """Maps a scope and an n-gram to the latest place that has it. The older half goes first."""

    def __init__(self) -> None:
        self._newer: dict[tuple[object, ...], _Place] = {}
        self._older: dict[tuple[object, ...], _Place] = {}
        self._num_newer = 0  # tokens

    def add(self, scope: object, tokens: list[int]) -> None:
        if self._num_newer + len(tokens) > MOST_TOKENS // 2:
            self._older, self._newer, self._num_newer = self._newer, {}, 0
        self._num_newer += len(tokens)
        for end in range(_SIZES[0], len(tokens)):
            place = tokens, end
            for size in _SIZES:
                self._newer[scope, *tokens[end - size : end]] = place

    def find(self, scope: object, gram: list[int]) -> _Place | None:
        key = (scope, *gram)
        return self._newer.get(key) or self._older.get(key)


class _EarlierReplies(Copier):
    def __init__(self, sequence: Request, table: _Table, priors: Sequence[Acceptance]) -> None:
        super().__init__(sequence.token_ids, sequence.prompt_length - 1, priors)
        self._table = table
        self._scope = _scope_of(sequence)

    def _find(self, gram: list[int]) -> _Place | None:
        return self._table.find(self._scope, gram)


class ReplyDrafter(CopyingDrafter):
    def __init__(self, given: DrafterInputs) -> None:
        super().__init__(given)
        self._table = _Table()

    def _new_copier(self, sequence: Request) -> Copier:
        return _EarlierReplies(sequence, self._table, self._priors)

    def release(self, sequence: Request) -> None:
        super().release(sequence)
        start = max(0, sequence.prompt_length - _SIZES[0])  # so that a reply's start is found too
        self._table.add(_scope_of(sequence), sequence.token_ids[start : start + _MOST_OF_A_REPLY])


def _scope_of(sequence: Request) -> object:
    """Replies share drafts only where they would share the prefix cache, since speed is a hint."""
    return hash((sequence.cache_salt, sequence.lora_digest, sequence.cache_epoch))
