"""Counts and allocates the caches that the models' layers declare."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...models.cache import CacheSpec, PagedKV, PagedRows, SequenceState
from ...models.model import Model


class KVCache:
    """The memory behind every cache of some models, which all follow the same block tables.

    It has one spare block and one spare state slot. No request ever holds those, so padding and
    dummy sequences can write there.
    """

    def __init__(
        self,
        models: Sequence[Model],
        num_blocks: int,
        block_size: int,
        num_state_slots: int,
        num_window_blocks: int | None = None,
    ) -> None:
        """With `num_window_blocks`, the first model's windowed layers have blocks of their own."""
        self.block_size = block_size
        self.spare_block = num_blocks
        self.spare_window_block = num_window_blocks or 0
        self.spare_state_slot = num_state_slots
        self.windowed: set[CacheSpec] = set()
        if num_window_blocks is not None:
            self.windowed.update(windowed_specs(models[0]))

        self.memory: dict[CacheSpec, Any] = {}
        for model in models:
            for spec in model.cache_specs:
                if spec not in self.memory:  # an MTP head shares its target's hidden states
                    self.memory[spec] = self._allocate(spec, model.backend.device)

    def copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies the recurrent state of each pair's first slot to its second."""
        states = [each for spec, each in self.memory.items() if isinstance(spec, SequenceState)]
        sources = [state[source] for source, _ in pairs for state in states]
        targets = [state[target] for _, target in pairs for state in states]
        torch._foreach_copy_(targets, sources)

    def _allocate(self, spec: CacheSpec, device: torch.device) -> Any:
        num_blocks = 1 + (self.spare_window_block if spec in self.windowed else self.spare_block)
        match spec:
            case PagedKV():
                return spec.backend.new_cache(
                    num_blocks, self.block_size, spec.kv_heads, spec.head_dim, spec.dtype
                )
            case PagedRows():
                shape = [num_blocks, self.block_size, spec.width]
            case SequenceState():
                shape = [self.spare_state_slot + 1, *spec.shape]
        return torch.empty(shape, dtype=spec.dtype, device=device)


def windowed_specs(model: Model) -> list[PagedKV]:
    return [spec for spec in model.cache_specs if isinstance(spec, PagedKV) and spec.window]


def bytes_per_token(models: Iterable[Model]) -> int:
    """Returns what one token takes in the models' paged caches."""
    specs = {spec for model in models for spec in model.cache_specs}
    return sum(spec.token_bytes for spec in specs if not isinstance(spec, SequenceState))


def bytes_per_sequence(model: Model) -> int:
    """Returns what one running sequence takes in recurrent state, which most models lack."""
    specs = model.cache_specs
    return sum(spec.sequence_bytes for spec in specs if isinstance(spec, SequenceState))
