"""The gated short convolution that most of an LFM's blocks have in place of attention."""

from typing import NamedTuple

import torch

from microengine_kernels.interface import Activation
from microengine_kernels.settings import HALF_PRODUCT, Convolution

from ...weights.loader import Loader, NormStyle
from ...weights.shard import Channels
from ..cache import SequenceState
from .layer import ForwardContext


class ShortConvolutionConfig(NamedTuple):
    hidden_size: int
    num_taps: int
    bias: bool
    norms: NormStyle
    post_norm: bool  # whether the result has a norm before it joins the residual stream


class ShortConvolution:
    """An RMS norm, projections to B, C and x, then `C * convolution(B * x)`, and a projection."""

    def __init__(self, load: Loader, prefix: str, config: ShortConvolutionConfig) -> None:
        name = f"{prefix}.conv"
        width = config.hidden_size
        own = load.shard.part(Channels(width))
        b, c, x = (
            load.projection(f"{name}.in_proj", (3 * width, width), rows[own], bias=config.bias)
            for rows in torch.arange(3 * width).chunk(3)
        )
        self.norm = load.norm(f"{prefix}.operator_norm", width, config.norms)
        self.input = load.matrix(b, x, gated=True)
        self.gates = load.matrix(c)
        self.output = load.row_parallel(
            f"{name}.out_proj", Channels(width), width, bias=config.bias
        )
        self.post_norm = None
        if config.post_norm:
            self.post_norm = load.norm(f"{prefix}.post_operator_norm", width, config.norms)

        # Each of the two products comes out halved, which these factors undo exactly.
        weights = 4 * load.floats(f"{name}.conv.weight", width, 1, config.num_taps)[own, 0].T
        bias = None
        if config.bias:
            bias = load.to_device(2 * load.floats(f"{name}.conv.bias", width)[own])
        self.convolution = Convolution(load.to_device(weights), bias)
        self.state = SequenceState(
            (self.convolution.history_length, weights.shape[1]), torch.float32
        )
        self.cache_specs = [self.state]

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        inputs = ops.linear(hidden, self.input, norm=self.norm, gate=HALF_PRODUCT)
        convolved = ops.convolve(inputs, self.convolution, context.caches[self.state])
        hidden = context.rows_needed_after(self, hidden)
        convolved = context.rows_needed_after(self, convolved)
        gated = ops.gated(ops.linear(hidden, self.gates, norm=self.norm), convolved, HALF_PRODUCT)
        return context.add_projection(hidden, gated, self.output, self.post_norm)
