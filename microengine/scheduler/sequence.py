"""A request as the scheduler sees it: one token list and a few lengths."""

from collections.abc import Iterable


class Sequence:
    def __init__(self, prompt_token_ids: Iterable[int], max_length: int) -> None:
        self.token_ids = list(prompt_token_ids)  # only ever appended to
        self.prompt_length = len(self.token_ids)
        self.max_length = max_length
        self.num_computed = 0  # tokens whose keys and values are in the cache, or planned to be
        self.num_unseen = 0  # tokens that a planned step samples, and that are not committed yet
        self.num_unscored = 0  # the last tokens of the prompt, whose logprobs are wanted and not planned yet
        self.blocks: list[int] = []
        self.finished = False

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_unseen
