"""A request as the scheduler sees it: one list of tokens, and a few counts."""

import bisect
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy


class Media(NamedTuple):
    """The embeddings of a prompt's images, audio and video."""

    rows: list[int]  # the positions of the prompt that they fill, ascending
    embeds: numpy.ndarray  # float32 [rows, width]
    digests: list[bytes]  # one for each row, for the prefix cache
    positions: numpy.ndarray | None  # float32 [3, prompt length], for M-RoPE

    def within(self, start: int, end: int) -> slice:
        """Returns the part of `rows` that lies at positions `[start, end)`."""
        return slice(bisect.bisect_left(self.rows, start), bisect.bisect_left(self.rows, end))


class SortKey(NamedTuple):
    """A sequence's place in the order of service. The lowest goes first."""

    priority: int
    turn: int = 0  # the sequences of large calls take turns; see `Scheduler.add`
    arrival: int = 0


class Sequence:
    """A prompt and its reply so far, with how much of them the KV cache holds."""

    def __init__(
        self,
        prompt_token_ids: Iterable[int],
        max_length: int,
        priority: int = 0,
        cache_salt: str | None = None,
        media: Media | None = None,
    ) -> None:
        self.token_ids = list(prompt_token_ids)  # only ever appended to
        self.prompt_length = len(self.token_ids)
        self.max_length = max_length
        self.cache_salt = cache_salt
        self.media = media
        self.breakpoints: Iterable[int] = ()  # positions at which other prompts may part from it
        self.lora_slot = 0  # where the runner keeps its LoRA adapter; 0 is the base model
        self.lora_digest = b""  # of that adapter's weights, for the prefix cache
        self.cache_epoch: int | None = None  # the prefix cache's, when it was first looked up
        self.sort_key = SortKey(priority)
        self.call = 0  # the same for the sequences that arrived together
        self.in_large_call = False  # whether those are so many that they must make room for others
        self.blocked_on: Future[Any] | None = None  # it is in no step until this is None again
        self.finished = False

        self.num_computed = 0  # tokens whose keys and values are in the cache, or planned to be
        self.num_pending = 0  # tokens that planned steps add if all drafts are accepted
        self.pending_row = 0  # the row of that step that samples the latest pending token
        self.verified = 0, 0  # of its latest drafts, how many were accepted, and how many it had
        self.num_unscored = 0  # the prompt's last tokens, whose logprobs are wanted but not planned
        self.num_cached = 0  # prompt tokens that the prefix cache supplied

        self.num_admissions = 0  # how often it has started to run; preemption makes it start again
        self.state_slot = 0  # its index into the recurrent-state buffers while it runs
        self.blocks: list[int] = []  # each admission brings a new list, which then only grows
        self.window_blocks: list[int] = []  # the same for windowed layers that have their own
        self.block_keys: list[bytes] = []  # the prefix cache's key for each full block
        self.num_published = 0  # blocks that have been offered to the prefix cache

    @property
    def length(self) -> int:
        """The number of tokens, pending ones included."""
        return len(self.token_ids) + self.num_pending

    @property
    def num_left(self) -> int:
        """The number of tokens that no step has been planned for."""
        return self.length - self.num_computed
