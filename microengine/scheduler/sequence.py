"""A request as the scheduler sees it: one token list and a few lengths."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import numpy


class Media(NamedTuple):
    """What a prompt's images, audio and video came to."""

    rows: list[int]  # the positions that they fill, ascending
    embeds: numpy.ndarray  # float32 [rows, width]
    digests: list[bytes]  # for each row
    positions: numpy.ndarray | None  # float32 [3, prompt length], for M-RoPE

    def within(self, start: int, end: int) -> slice:
        return slice(bisect.bisect_left(self.rows, start), bisect.bisect_left(self.rows, end))


class Sequence:
    def __init__(
        self,
        prompt_token_ids: Iterable[int],
        max_length: int,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> None:
        self.token_ids = list(prompt_token_ids)  # only ever appended to
        self.prompt_length = len(self.token_ids)
        self.max_length, self.cache_salt = max_length, cache_salt
        self.rank = (priority, 0)  # and its place among arrivals; the lowest goes first
        self.num_computed = 0  # tokens whose keys and values are in the cache, or planned to be
        self.num_unseen = 0  # tokens that a planned step samples, and that are not committed yet
        self.unseen_row = 0  # the row of that step that draws the latest
        self.num_unscored = (
            0  # the last tokens of the prompt, whose logprobs are wanted and not planned yet
        )
        self.num_cached = 0  # prompt tokens that the prefix cache supplied
        self.num_admissions = 0  # each brings new blocks
        self.media: Media | None = None
        self.seat = 0  # its own among the running, for state that is not paged
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.num_published = 0  # blocks
        self.finished = False

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_unseen

    @property
    def num_left(self) -> int:
        return self.length - self.num_computed
