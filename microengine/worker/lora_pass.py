"""A model's LoRA adapters, and the forward pass that applies them.

Only a batch in which some sequence has an adapter takes this pass. Any other takes the plain one,
and so costs what it does with no adapter loaded.
"""

from collections.abc import Callable

from ..batch import Batch
from ..lora.lora import Lora
from ..models.cache import Caches
from ..models.decoder import Decoder
from ..models.model import Forward
from .graphs import Graphs


class LoraPass:
    """It is compiled again only for an adapter that reaches further than all those before it."""

    def __init__(
        self, model: Decoder, caches: Caches, record_graphs: Callable[[Forward], Graphs] | None
    ) -> None:
        self._model = model
        self._caches = caches
        self._record_graphs = record_graphs
        self._loras = model.backend.new_loras()
        self._is_recorded = False
        self.forward: Forward = model.bind(caches, self._loras)
        self.graphs: Graphs | None = None

    def add(self, slot: int, lora: Lora) -> None:
        """If this fails, for want of memory say, the other adapters still work."""
        if slot < 1 or slot in self._loras.slots:
            raise ValueError(f"slot {slot} cannot take an adapter")
        try:
            is_outdated = self._loras.add(slot, lora.changes_to(self._model))
            if is_outdated or not self._is_recorded:
                self._bind()
                if self._record_graphs:
                    self.graphs = self._record_graphs(self.forward)
                self._is_recorded = True
        except BaseException:
            self._loras.remove(slot)
            self._bind()
            raise

    def remove(self, slot: int) -> None:
        self._loras.remove(slot)

    def is_needed_for(self, batch: Batch) -> bool:
        slots = set(batch.host.lora_slots.tolist()) - {0}
        if empty := slots - self._loras.slots:
            raise ValueError(f"a sequence wants the adapter in slot {min(empty)}, which is empty")
        return bool(slots)

    def _bind(self) -> None:
        """Drops the graphs, which may point to tables that have moved, and compiles anew."""
        self.graphs = None
        self._is_recorded = False
        self.forward = self._model.bind(self._caches, self._loras)
