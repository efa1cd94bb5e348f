"""What a layer is, and what the layers of one forward pass share."""

import copy
from collections.abc import Callable, Sequence
from typing import Protocol

from microengine_kernels.interface import Activation, LayerCache, Matrix, Ops
from microengine_kernels.settings import Norm

from ...weights.loader import Loader
from ..cache import Caches, CacheSpec
from ..collectives import Collectives
from .rope import Rope


class Layer(Protocol):
    """One residual branch of a decoder, with its norm."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """The caches that it needs. A layer with none treats each token by itself."""

    def forward(self, context: "ForwardContext", hidden: Activation) -> Activation:
        """Returns the residual stream, `[tokens, hidden size]`, with this layer's result added."""


# A layer whose weights have not been loaded yet.
LayerFactory = Callable[[Loader], Layer]


class ForwardContext:
    """The ops, caches and ranks of one forward pass."""

    def __init__(
        self, ops: Ops, caches: Caches, collectives: Collectives, last_for_all_rows: Layer | None
    ) -> None:
        self.ops = ops
        self.caches = caches
        self._collectives = collectives
        self._is_split = collectives.shard.size > 1
        self._last_for_all_rows = last_for_all_rows
        self._rotations: dict[Rope, Activation] = {}
        self._has_selected = False
        self._adds_residual = True
        # Some layers leave these for later ones.
        self.latest_kv: dict[int | None, LayerCache] = {}  # by window
        self.per_layer_inputs: Activation = None

    def without_residual(self) -> "ForwardContext":
        """Returns a context in which a layer gives its result alone, and not added to its input."""
        context = copy.copy(self)
        context._adds_residual = False
        return context

    def rotation(self, rope: Rope) -> Activation:
        """Returns the cosines and sines of each token's position, computed once for all layers."""
        if rope not in self._rotations:
            self._rotations[rope] = self.ops.rotary(rope.frequencies, rope.scale, rope.axes)
        return self._rotations[rope]

    def rows_needed_after(self, layer: Layer, x: Activation) -> Activation:
        """Returns `x`, or only its output rows if nothing after `layer` reads the others."""
        if layer is self._last_for_all_rows:
            self._has_selected = True
            return self.ops.select_outputs(x)
        return x

    def current_rows(self, x: Activation) -> Activation:
        """Takes a row for each token, and returns those that the residual stream still has."""
        return self.ops.select_outputs(x) if self._has_selected else x

    def begin_sum(self, hidden: Activation | None) -> Activation | None:
        """Returns what this rank's terms of a sum are added to. `end_sum` takes their total."""
        return hidden if self._adds_residual and not self._is_split else None

    def end_sum(self, hidden: Activation | None, total: Activation) -> Activation:
        """Returns `hidden` plus every rank's terms."""
        if not self._is_split:
            return total
        return self.ops.reduce(total, self._collectives.all_reduce, add_to=hidden)

    def add_projection(
        self, hidden: Activation | None, x: Activation, matrix: Matrix, norm: Norm | None = None
    ) -> Activation:
        """Returns `hidden + norm(x @ matrix.T)` for a row-parallel matrix, over all ranks."""
        if norm is not None:
            return self.ops.norm(self.add_projection(None, x, matrix), norm, add_to=hidden)
        return self.end_sum(hidden, self.ops.linear(x, matrix, add_to=self.begin_sum(hidden)))
