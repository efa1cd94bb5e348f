"""Attention metadata, and the state that a plan is classified into."""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor

from ..scheduler.plan import Plan
from ..scheduler.sequence import Sequence


class AttentionState(enum.Enum):
    SPEC_DECODE = enum.auto()
    PREFILL_NO_CACHE = enum.auto()
    DECODE_ONLY = enum.auto()
    PREFILL_CACHE_HIT = enum.auto()
    CHUNKED_PREFILL = enum.auto()

    @classmethod
    def of(cls, plan: Plan[Sequence]) -> "AttentionState":
        if any(span.end > span.length for span in plan) and all(span.decoding for span in plan):
            return cls.SPEC_DECODE
        if all(span.start == 0 for span in plan):
            return cls.PREFILL_NO_CACHE
        if all(span.end - span.start == 1 for span in plan):
            return cls.DECODE_ONLY
        if all(span.samples for span in plan):
            return cls.PREFILL_CACHE_HIT
        return cls.CHUNKED_PREFILL


def check_devices(holder: object, device: torch.device) -> None:
    """Every tensor field must be on `device`, but for host copies, whose names end in `_cpu`."""
    for name, value in vars(holder).items():
        if isinstance(value, Tensor):
            expected = torch.device("cpu") if name.endswith("_cpu") else device
            if value.device != expected:
                raise ValueError(
                    f"{type(holder).__name__}.{name} is on {value.device}, but must be on {expected}"
                )


@dataclass(frozen=True)
class AttentionMetadata:
    """Made only by `place_batch`. All tensors are int32."""

    device: torch.device
    state: AttentionState
    query_start_loc: Tensor  # [seqs + 1], where each sequence's tokens start in the batch
    seq_lens: Tensor  # [seqs], tokens in the cache once this step has written its own
    block_tables: Tensor  # [seqs, most blocks], padded with 0
    slot_mapping: Tensor  # [tokens], block * block_size + offset
    known_lens: Tensor  # [seqs], `seq_lens` without drafts
    seats: Tensor  # [seqs], where each one's recurrent state is
    query_start_loc_cpu: Tensor
    seq_lens_cpu: Tensor
    known_lens_cpu: Tensor

    def __post_init__(self) -> None:
        check_devices(self, self.device)

    @property
    def one_token_each(self) -> bool:
        return self.state is AttentionState.DECODE_ONLY

    @property
    def short_queries(self) -> bool:
        return self.state in (AttentionState.DECODE_ONLY, AttentionState.SPEC_DECODE)

    @property
    def query_lens(self) -> Tensor:
        return self.query_start_loc[1:] - self.query_start_loc[:-1]

    @property
    def num_computed_tokens(self) -> Tensor:
        return self.seq_lens - self.query_lens
