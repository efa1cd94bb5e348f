"""What a layer is, and what the layers of one forward pass share."""

from collections.abc import Callable, Sequence
from typing import Protocol

from microengine_kernels.interface import Activation, Matrix, Ops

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
        self, ops: Ops, caches: Caches, collectives: Collectives, last_cached_layer: Layer
    ) -> None:
        self.ops = ops
        self.caches = caches
        # Once this layer has filled its cache, nothing reads any but the output rows.
        self.last_cached_layer = last_cached_layer
        self._collectives = collectives
        self._rotations: dict[Rope, Activation] = {}

    def rotation(self, rope: Rope) -> Activation:
        """Returns the cosines and sines of each token's position, computed once for all layers."""
        if rope not in self._rotations:
            self._rotations[rope] = self.ops.rotary(rope.frequencies, rope.scale)
        return self._rotations[rope]

    def add_projection(self, hidden: Activation, x: Activation, matrix: Matrix) -> Activation:
        """Returns `hidden + x @ matrix.T` for a row-parallel matrix, summed over the ranks."""
        if self._collectives.shard.size == 1:
            return self.ops.linear(x, matrix, add_to=hidden)
        partial = self.ops.linear(x, matrix)
        return self.ops.reduce(partial, self._collectives.all_reduce, add_to=hidden)
