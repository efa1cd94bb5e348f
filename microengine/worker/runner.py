"""A model on its device, with its KV cache."""

from collections import abc

import torch
from torch import Tensor

from microengine_kernels import cuda
from microengine_kernels.transfer import Words

from ..models.model import Model
from ..scheduler.plan import Plan, Span
from ..scheduler.sequence import Sequence
from .attention import AttentionState
from .batch_builder import Batch, build_batch
from .devices import Placement
from .graphs import Graphs


class Runner:
    """It can run once `allocate` has given it a cache."""

    announce: abc.Callable[[Batch], None] | None = None  # tells the other ranks of a split model

    def __init__(
        self, model: Model, placement: Placement, block_size: int, vocab_size: int, context: int
    ) -> None:
        self.model, self.placement, self.block_size = model, placement, block_size
        self.vocab_size, self.context, self.block_bytes = (
            vocab_size,
            context,
            model.token_bytes * block_size,
        )
        # Where C++ does the heavy work, torch's threads would only spin against ours.
        self._torch_threads = 1 if placement.cpu_kernels else placement.num_threads
        all_native = placement.cpu_kernels and model.path == "native" and model.shard.size == 1
        self._uses_torch = placement.device.type == "cpu" and not all_native

    def allocate(self, num_blocks: int, num_seats: int) -> None:
        """One block more is kept for padding and dummy requests. Graphs of an earlier cache go with it."""
        self._model, self.spare_block = (
            self.model.bind(num_blocks + 1, self.block_size, num_seats),
            num_blocks,
        )
        self._graphs = Graphs(self._model, self.spare_block)

    def record_graphs(self, context: int, most_tokens: dict[AttentionState, int]) -> None:
        if self.model.graphable and (recorder := cuda.graph_recorder(self.placement.device)):
            self._graphs.record(
                recorder, self.placement.device, self.block_size, context, most_tokens
            )

    def build_batch(
        self, plan: Plan[Sequence], extras: abc.Sequence[Words] = (), unseen: Tensor | None = None
    ) -> Batch:
        return build_batch(
            plan,
            self.block_size,
            self.placement.device,
            extras,
            unseen,
            self._graphs.padding(plan),
            self.model,
        )

    def forward(self, batch: Batch) -> Tensor:
        """Logits `[output rows, vocabulary]`, valid until the next call."""
        if self.announce:
            self.announce(batch)
        if (logits := self._graphs.replay(batch)) is not None:
            return logits
        if not self._uses_torch:
            return self._model(batch)
        # torch's thread count belongs to the whole process, so ours holds only for the step.
        theirs = torch.get_num_threads()
        torch.set_num_threads(self._torch_threads)
        try:
            return self._model(batch)
        finally:
            torch.set_num_threads(theirs)

    def error_against(self, token_ids: list[int], expected: Tensor) -> float:
        """The mean relative error of the logits, computed in two chunks beside another sequence."""
        length, per_sequence = len(token_ids), -(-len(token_ids) // self.block_size)
        self.allocate(2 * per_sequence, 2)
        sequences, logits = [Sequence(ids, length + 1) for ids in (token_ids[::-1], token_ids)], []
        for seat, sequence in enumerate(sequences):
            sequence.seat, sequence.blocks = seat, list(range(seat, 2 * per_sequence, 2))
        for start, end in ((0, length // 2), (length // 2, length)):
            plan = [
                Span(each, start, end, length + 1, scored=range(start, end)) for each in sequences
            ]
            logits.append(self.forward(self.build_batch(plan))[end - start :].float().cpu())
        scale = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
        return float(((torch.cat(logits) - expected).norm(dim=-1) / scale).mean())
