"""Chooses the path that a checkpoint takes. The adapter's modules are imported only if it is needed."""

from typing import Any, NamedTuple

from microengine_kernels import CpuKernels
from microengine_kernels.interface import Backend

from ..errors import ModelLoadError
from ..weights.safetensors import Weights
from ..weights.shard import Shard
from .checkpoint import Checkpoint
from .decoder import Decoder
from .model import Model


class Models(NamedTuple):
    model: Model
    mtp_head: Model | None = None
    pretrained: Any = None  # transformers' model, for its media encoders


def load_models(
    checkpoint: Checkpoint,
    weights: Weights,
    backend: Backend,
    kernels: CpuKernels | None,
    mtp: bool,
    shard: Shard,
) -> Models:
    if checkpoint.spec is not None and mtp:
        raise ModelLoadError(f"{checkpoint.name} has no MTP head", "speculation")
    if checkpoint.spec is not None and (shard.rank or not checkpoint.media_kinds):
        return Models(Decoder(checkpoint.spec, weights, backend, shard))

    from .hf.adapter import Adapter
    from .hf.mtp import MtpHead, load_mtp
    from .hf.pretrained import load_pretrained
    from .hf.split import split_layers, split_vocabulary

    if checkpoint.spec is not None:
        return Models(
            Decoder(checkpoint.spec, weights, backend, shard),
            None,
            load_pretrained(checkpoint, weights.dtype),
        )
    options = {} if backend.device.type == "cuda" else {"experts_implementation": "eager"}
    with shard.in_turn():  # or the host would hold a whole model for each rank
        pretrained = load_pretrained(checkpoint, weights.dtype, **options)
        head = load_mtp(checkpoint, pretrained) if mtp else None
        if shard.size > 1:
            split_vocabulary(pretrained, shard)
            for layers in (pretrained.get_decoder(), *(head.layers if head else ())):
                split_layers(layers, shard)
    adapter = Adapter(checkpoint, pretrained, weights, backend, kernels, shard)
    return Models(
        adapter, head and MtpHead(head, adapter), pretrained if checkpoint.media_kinds else None
    )
