"""Builds a checkpoint's model: on the native decoder if it can, and else on the adapter."""

from microengine_kernels import Backend

from ..errors import ModelLoadError
from ..weights.loader import Loader
from ..weights.precision import Precision
from ..weights.safetensors import SafetensorsSource
from .checkpoint import Checkpoint
from .collectives import Collectives
from .decoder import Decoder
from .model import Model
from .mtp import MtpHead


def build_models(
    checkpoint: Checkpoint,
    source: SafetensorsSource,
    precision: Precision,
    backend: Backend,
    collectives: Collectives,
    with_mtp: bool,
) -> list[Model]:
    """Returns the model, followed by its MTP head if that is wanted."""
    spec = checkpoint.spec
    mtp = spec.mtp if spec else None
    if with_mtp and (mtp is None or f"{mtp.projection}.weight" not in source):
        raise ModelLoadError(f"{checkpoint.name} has no MTP head that we can run", "speculation")

    if spec is None:
        # transformers' modelling code takes seconds to import, so only the adapter pays for it.
        from .hf.adapter import Adapter

        weight_bytes = source.num_elements * precision.dtype.itemsize
        return [Adapter(checkpoint, precision, backend, weight_bytes)]

    shard = collectives.shard
    decoder = Decoder(spec, Loader(source, precision, backend, shard), collectives, with_mtp)
    if mtp and with_mtp:
        return [decoder, MtpHead(mtp, Loader(source, precision, backend, shard), decoder)]
    return [decoder]
