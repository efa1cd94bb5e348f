"""DeepStack, in which a vision encoder's inner features join the decoder's first blocks."""

from microengine_kernels.interface import Activation

from ...weights.loader import Loader
from .layer import ForwardContext


class DeepStack:
    """Adds one more part of the media's embeddings to their rows."""

    cache_specs = ()

    def __init__(self, load: Loader, part: int) -> None:
        self.part = part

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        return context.rows_needed_after(self, context.ops.place_media(hidden, self.part))
