"""Builds a checkpoint's model: on the native decoder if it can, and else on the adapter."""

from typing import Any, NamedTuple

from microengine_kernels import Backend, CpuKernels

from ..errors import ModelLoadError
from ..weights.loader import Loader
from ..weights.precision import Precision
from ..weights.safetensors import SafetensorsSource
from .checkpoint import Checkpoint
from .collectives import Collectives
from .decoder import Decoder
from .model import Model


class BuiltModel(NamedTuple):
    """A model, and what came with it from the same checkpoint."""

    model: Model
    mtp_head: Model | None = None
    pretrained: Any = None  # transformers' model, if its media encoders are wanted


def build_model(
    checkpoint: Checkpoint,
    source: SafetensorsSource,
    precision: Precision,
    backend: Backend,
    cpu_kernels: CpuKernels | None,
    collectives: Collectives,
    with_mtp: bool,
) -> BuiltModel:
    # transformers' modelling code takes seconds to import, so `hf` is imported only when needed.
    if checkpoint.spec is None:
        from .hf.build import build_on_adapter

        adapter, mtp_head, pretrained = build_on_adapter(
            checkpoint,
            precision,
            backend,
            cpu_kernels,
            collectives,
            weight_bytes=source.num_elements * precision.dtype.itemsize // collectives.shard.size,
            with_mtp=with_mtp,
        )
        return BuiltModel(adapter, mtp_head, pretrained if checkpoint.media_kinds else None)

    if with_mtp:
        raise ModelLoadError(f"{checkpoint.name} has no MTP head", "speculation")
    loader = Loader(source, precision, backend, collectives.shard)
    decoder = Decoder(checkpoint.spec, loader, collectives)
    if checkpoint.media_kinds and collectives.shard.rank == 0:
        from .hf.pretrained import load_pretrained

        return BuiltModel(decoder, pretrained=load_pretrained(checkpoint, precision.dtype))
    return BuiltModel(decoder)
