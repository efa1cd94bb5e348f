"""The second half of a Gemma 4 block: an MLP, perhaps with experts beside it."""

from typing import NamedTuple

import torch

from microengine_kernels.interface import Activation
from microengine_kernels.settings import Norm, Routing

from ...weights.loader import Loader
from .expert_weights import ExpertSizes, load_experts
from .layer import ForwardContext
from .mlp import GatedMLP, MLPConfig


class FeedForwardConfig(NamedTuple):
    mlp: MLPConfig
    experts: ExpertSizes | None
    top_k: int


class Gemma4FeedForward:
    """Adds the normalised sum of the MLP and the experts."""

    cache_specs = ()

    def __init__(self, load: Loader, prefix: str, config: FeedForwardConfig) -> None:
        mlp = config.mlp
        self.experts = None
        if config.experts:
            self.experts = _Experts(load, prefix, mlp, config.experts, config.top_k)
            self.sum_norm = load.norm(f"{prefix}.{mlp.post_norm_name}", mlp.hidden_size, mlp.norms)
            mlp = mlp._replace(post_norm_name=f"{mlp.post_norm_name}_1")
        self.mlp = GatedMLP(load, prefix, mlp)

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        if self.experts is None:
            return self.mlp.forward(context, hidden)
        total = self.mlp.add_to(None, context, hidden)
        total = self.experts.add_to(total, context, hidden)
        return context.ops.norm(total, self.sum_norm, add_to=hidden)


class BlockScale:
    """Scales the whole residual stream, at the end of a block."""

    cache_specs = ()

    def __init__(self, load: Loader, prefix: str) -> None:
        self.scale = load.constant(f"{prefix}.layer_scalar")

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        return context.ops.scale(hidden, self.scale)


class _Experts:
    """The experts' branch. Its router, its input and its result each have a norm of their own."""

    def __init__(
        self, load: Loader, prefix: str, mlp: MLPConfig, sizes: ExpertSizes, top_k: int
    ) -> None:
        count, width, _ = sizes
        router = f"{prefix}.router"
        router_scale = load.floats(f"{router}.scale", width) * width**-0.5
        self.router_norm = Norm(load.to_device(router_scale), mlp.norms.eps)
        self.router = load.matrix(
            load.projection(f"{router}.proj", (count, width)),
            precision=load.precision.unquantized(),
        )
        self.routing = Routing(
            top_k=top_k,
            sigmoid=False,
            normalize=True,
            scales=load.to_device(load.floats(f"{router}.per_expert_scale", count)),
            choice_bias=load.to_device(torch.zeros(count, dtype=torch.float32)),
        )
        self.norm = load.norm(f"{prefix}.{mlp.norm_name}_2", width, mlp.norms)
        self.weights = load_experts(load, prefix, sizes, biased=False)
        self.gate = mlp.gate
        self.post_norm = load.norm(f"{prefix}.{mlp.post_norm_name}_2", width, mlp.norms)

    def add_to(self, total: Activation, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        logits = ops.linear(hidden, self.router, norm=self.router_norm)
        gate_up, down = self.weights
        own = ops.experts(
            hidden, logits, self.routing, gate_up, down, norm=self.norm, gate=self.gate
        )
        return ops.norm(context.end_sum(None, own), self.post_norm, add_to=total)
