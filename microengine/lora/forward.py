"""The forward pass that applies LoRA adapters, and the commands that add and remove them.

Only a batch in which some sequence has an adapter takes this pass. Any other takes the plain one,
and so costs what it does with no adapter loaded.
"""

from typing import ClassVar

from ..control.worker import Tensors, Worker, WorkerCommand
from ..core.batch import Batch
from ..core.worker.runner import ForwardPass, ModelRunner
from ..models.decoder import Decoder
from .lora import Lora


class AddLora(WorkerCommand, frozen=True):
    """Gives an adapter to the sequences whose `lora_slot` is `slot`."""

    can_retry: ClassVar[bool] = True
    slot: int
    content: bytes

    def apply(self, worker: Worker, tensors: Tensors) -> None:
        lora_pass(worker.runner).add(self.slot, Lora.from_bytes(self.content), worker.runner)


class RemoveLora(WorkerCommand, frozen=True):
    slot: int

    def apply(self, worker: Worker, tensors: Tensors) -> None:
        lora_pass(worker.runner).remove(self.slot, worker.runner)


def lora_pass(runner: ModelRunner) -> "LoraPass":
    """Returns a runner's pass for adapters, which the first of them adds."""
    last = runner.passes[-1]
    if not isinstance(last, LoraPass):
        last = LoraPass(runner)
        runner.passes.append(last)
    return last


class LoraPass(ForwardPass):
    """It is compiled again only for an adapter that reaches further than all those before it."""

    def __init__(self, runner: ModelRunner) -> None:
        assert isinstance(runner.model, Decoder)  # no adapter can be read for another model
        self._model = runner.model
        self._caches = runner.cache.memory
        self.loras = self._model.backend.new_loras()
        self._is_recorded = False
        super().__init__(self._model.bind(self._caches, self.loras))

    def add(self, slot: int, lora: Lora, runner: ModelRunner) -> None:
        """If this fails, for want of memory say, the other adapters still work."""
        if slot < 1 or slot in self.loras.slots:
            raise ValueError(f"slot {slot} cannot take an adapter")
        try:
            is_outdated = self.loras.add(slot, lora.changes_to(self._model))
            if embeddings := lora.embeddings_for(self._model):
                self.loras.embeddings[slot] = embeddings
            if is_outdated or embeddings or not self._is_recorded:
                self._record(runner)
        except BaseException:
            self.loras.remove(slot)
            self._bind()
            raise

    def remove(self, slot: int, runner: ModelRunner) -> None:
        had_embeddings = slot in self.loras.embeddings
        self.loras.remove(slot)
        if had_embeddings:
            self._record(runner)

    def serves(self, batch: Batch) -> bool:
        slots = set(batch.host.lora_slots.tolist()) - {0}
        if empty := slots - self.loras.slots:
            raise ValueError(f"a sequence wants the adapter in slot {min(empty)}, which is empty")
        return bool(slots)

    def _record(self, runner: ModelRunner) -> None:
        self._bind()
        runner.record_graphs(self)
        self._is_recorded = True

    def _bind(self) -> None:
        """Drops the graphs, which may point to tables that have moved, and compiles anew."""
        self.graphs = None
        self._is_recorded = False
        self.forward = self._model.bind(self._caches, self.loras)
