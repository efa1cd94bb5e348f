"""Loads transformers' modules, cuts them down to this rank, and wraps them in the adapter."""

from typing import Any

from microengine_kernels import Backend, CpuKernels

from ...weights.precision import Precision
from ..checkpoint import Checkpoint
from ..collectives import Collectives
from .adapter import Adapter
from .mtp import MtpHead, load_mtp
from .pretrained import load_pretrained
from .split import split_layers, split_vocabulary


def build_on_adapter(
    checkpoint: Checkpoint,
    precision: Precision,
    backend: Backend,
    cpu_kernels: CpuKernels | None,
    collectives: Collectives,
    weight_bytes: int,
    with_mtp: bool,
) -> tuple[Adapter, MtpHead | None, Any]:
    """Returns the model, its MTP head if that is wanted, and transformers' whole model."""
    options = {}
    if backend.device.type != "cuda":
        options["experts_implementation"] = "eager"

    mtp_module: Any = None
    with collectives.in_turn():  # or the host would hold a whole model for each rank
        pretrained = load_pretrained(checkpoint, precision.dtype, **options)
        if with_mtp:
            mtp_module = load_mtp(checkpoint, pretrained)
        if collectives.shard.size > 1:
            split_vocabulary(pretrained, collectives)
            split_layers(pretrained.get_decoder(), collectives)
            if with_mtp:
                split_layers(mtp_module.layers, collectives)

    adapter = Adapter(
        checkpoint,
        pretrained,
        precision,
        backend,
        cpu_kernels,
        collectives,
        weight_bytes,
        keeps_hidden_states=with_mtp,
    )
    mtp_head = MtpHead(mtp_module, adapter) if with_mtp else None
    return adapter, mtp_head, pretrained
