"""Builds a checkpoint's model, on the native decoder or else on the transformers backend."""

import functools
import logging
from collections.abc import Callable

from tqdm import tqdm

from microengine_kernels import Backend

from ..errors import ModelLoadError
from ..weights.dry_run import DryRunLoader
from ..weights.loader import Loader
from ..weights.precision import Precision
from ..weights.shard import Shard
from ..weights.source import Source
from .checkpoint import Checkpoint
from .collectives import Collectives
from .decoder import Decoder, DecoderSpec
from .families.common import BLOCKS
from .model import Model
from .mtp import MtpHead

_log = logging.getLogger(__name__)


def build_models(
    checkpoint: Checkpoint,
    source: Source,
    precision: Precision,
    backend: Backend,
    collectives: Collectives,
    with_mtp: bool,
) -> list[Model]:
    """Returns the model, followed by its MTP head if that is wanted."""
    spec = checkpoint.spec
    mtp = spec.mtp if spec else None
    if with_mtp and (mtp is None or f"{mtp.projection}.weight" not in source):
        cause = "" if spec else f", since {checkpoint.why_not_native}"
        message = f"{checkpoint.name} has no MTP head that we can run{cause}"
        raise ModelLoadError(message, "speculation")

    if spec is None:
        # transformers' modelling code takes seconds to import, so only this backend pays for it.
        from .hf.model import TransformersModel

        return [TransformersModel(checkpoint, source, precision, backend)]

    precision = precision._replace(has_outliers=spec.has_outliers)
    source.check_num_layers(BLOCKS, checkpoint.text_config.num_hidden_layers)
    dry_run = functools.partial(DryRunLoader, source, precision, backend, Shard())
    _native_models(spec, dry_run, Collectives(), with_mtp)
    source.check_all_are_used()
    # With `disable=None`, only a terminal shows it.
    with tqdm(
        desc="weights",
        total=source.bytes_in_memory(precision) // collectives.shard.size,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=None if _log.isEnabledFor(logging.INFO) else True,
    ) as bar:
        loader = functools.partial(
            Loader, source, precision, backend, collectives.shard, bar.update
        )
        return _native_models(spec, loader, collectives, with_mtp)


def _native_models(
    spec: DecoderSpec, new_loader: Callable[[], Loader], collectives: Collectives, with_mtp: bool
) -> list[Model]:
    load = new_loader()
    decoder = Decoder(spec, load, collectives, with_mtp)
    decoder.inventory = load.inventory
    if not (spec.mtp and with_mtp):
        return [decoder]

    load = new_loader()
    head = MtpHead(spec.mtp, load, decoder)
    head.inventory = load.inventory
    return [decoder, head]
