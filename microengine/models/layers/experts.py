"""A mixture of experts: a router gives each token a few of many MLPs."""

from typing import NamedTuple

import torch

from microengine_kernels.interface import Activation
from microengine_kernels.settings import SILU, Gate, Routing

from ...weights.loader import Loader, NormStyle
from .expert_weights import ExpertSizes, load_experts
from .layer import ForwardContext
from .mlp import MLPNames, MLPWeights


class SharedExpert(NamedTuple):
    """An MLP that every token takes, beside those that it is routed to."""

    names: MLPNames
    inner_size: int
    gate_name: str | None = None  # of a projection whose sigmoid weighs it


class MixtureConfig(NamedTuple):
    sizes: ExpertSizes
    top_k: int
    norms: NormStyle
    normalize: bool = True  # whether the chosen experts' weights are made to sum to 1
    gate: Gate = SILU
    shared: SharedExpert | None = None
    name: str = "mlp"
    router_name: str = "gate"
    norm_name: str | None = "post_attention_layernorm"  # of the input's norm, if it has one
    gated: bool = True  # or else each product of an up projection is its own gate
    latent_size: int | None = None  # if the experts work between two projections, at this width
    biased: bool = False  # gpt-oss: the router and the experts have biases
    # DeepSeek's routing is in float32, with sigmoids, a bias on the choice, and groups.
    sigmoid: bool = False
    choice_bias_name: str | None = "gate.e_score_correction_bias"
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class Mixture:
    """An RMS norm, then the weighted sum of each token's experts, and of any shared one."""

    cache_specs = ()

    def __init__(self, load: Loader, prefix: str, config: MixtureConfig) -> None:
        count, width, _ = config.sizes
        name = f"{prefix}.{config.name}"
        if f"{prefix}.block_sparse_moe.gate.weight" in load:  # Mixtral's name
            name = f"{prefix}.block_sparse_moe"
        router = f"{name}.{config.router_name}"
        if f"{router}.layer.weight" in load:  # the name in Granite's files
            router = f"{router}.layer"

        # A router is small, and rounding it would change which experts are chosen.
        precision = load.precision.unquantized()
        choice_bias = torch.zeros(count)
        if config.sigmoid:
            precision = precision.in_float32()
        if config.sigmoid and config.choice_bias_name:
            choice_bias = load.floats(f"{name}.{config.choice_bias_name}", count)

        self.norm = None
        if config.norm_name:
            self.norm = load.norm(f"{prefix}.{config.norm_name}", width, config.norms)
        self.router = load.matrix(
            load.projection(router, (count, width), bias=config.biased), precision=precision
        )
        self.routing = Routing(
            top_k=config.top_k,
            sigmoid=config.sigmoid,
            normalize=config.normalize,
            scales=load.to_device(torch.full((count,), config.scale, dtype=torch.float32)),
            choice_bias=load.to_device(choice_bias.float()),
            num_groups=config.num_groups,
            top_groups=config.top_groups,
        )
        sizes = config.sizes._replace(width=config.latent_size or width)
        self.experts = load_experts(load, name, sizes, config.biased, config.gated)
        self.to_latent = self.from_latent = None
        if config.latent_size:
            self.to_latent = load.matrix(
                load.projection(f"{name}.fc1_latent_proj", (sizes.width, width))
            )
            self.from_latent = load.matrix(
                load.projection(f"{name}.fc2_latent_proj", (width, sizes.width))
            )
        self.gate = config.gate

        shared = config.shared
        self.shared = None
        self.shared_gate = None
        if shared:
            self.shared = MLPWeights.load(load, prefix, shared.names, width, shared.inner_size)
        if shared and shared.gate_name:
            gate = load.projection(f"{name}.{shared.gate_name}", (1, width))
            self.shared_gate = load.matrix(gate, precision=precision)

    def forward(self, context: ForwardContext, hidden: Activation) -> Activation:
        ops = context.ops
        # Whatever reads `hidden` comes first, since the sum may overwrite it.
        logits = ops.linear(hidden, self.router, norm=self.norm)
        if self.shared:
            inner = self.shared.inner(ops, hidden, self.norm, self.gate)
        if self.shared_gate is not None:
            inner = ops.sigmoid_gate(inner, ops.linear(hidden, self.shared_gate, norm=self.norm))

        total = context.begin_sum(hidden)
        experts = (logits, self.routing, self.experts.gate_up, self.experts.down)
        if self.to_latent is None:
            total = ops.experts(hidden, *experts, norm=self.norm, add_to=total, gate=self.gate)
        else:
            latents = ops.linear(hidden, self.to_latent, norm=self.norm)
            latents = ops.experts(latents, *experts, norm=None, gate=self.gate)
            total = ops.linear(latents, self.from_latent, add_to=total)
        if self.shared:
            total = ops.linear(inner, self.shared.down, add_to=total)
        return context.end_sum(hidden, total)
