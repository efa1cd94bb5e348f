"""Holds the Triton kernels to their references, on the user's own GPU and model.

That a kernel compiles, and that the tensor cores round alike from tile to tile, are properties of
each GPU and compiler. So they are tested there, and not assumed.
"""

import contextlib
import hashlib
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch

from microengine_kernels import cuda
from microengine_kernels.caches import cache_folder
from microengine_kernels.cuda import chain
from microengine_kernels.cuda.backend import TritonBackend
from microengine_kernels.cuda.fallback import OPS, Comparison
from microengine_kernels.cuda.stack import TILE_HEIGHTS
from microengine_kernels.interface import Loras
from microengine_kernels.loras import LoraChange, LoraTerm

from ..core.scheduler.plan import Span
from ..errors import ModelLoadError
from ..models.decoder import Decoder
from ..models.model import Model
from .trial import SHORT_LENGTH, Setting, Trial, logits_of

_log = logging.getLogger(__name__)

_LORA_RANK = 16
_LORA_SCALE = 0.25  # of a term, against its inputs
# What a card can turn out to be, if its kernels are right.
_EXACT = "exact"
_EXACT_IF_SHORT = "exact with short tiles"
_INEXACT = "not exact"


class _Outcome(NamedTuple):
    faults: dict[str, str]  # by op, of any rank
    shares: dict[str, float]  # each op's worst error, as a share of what it is allowed
    is_invariant: bool


def check_kernels(model: Model, setting: Setting, description: object = None) -> dict[str, float]:
    """Moves each op that fails to its reference, and settles whether the backend is exact.

    With a `description` of the model's shape, the verdict is kept on disk, and later starts run
    only a short text. Returns each op's worst error, as a share of what it is allowed.
    """
    backend = model.backend
    assert isinstance(backend, TritonBackend)
    path = _verdict_path(model, setting, description)
    verdict = ""
    with contextlib.suppress(OSError, UnicodeError):
        verdict = path.read_text() if description else ""
    if model.collectives.minimum(verdict in (_EXACT, _EXACT_IF_SHORT, _INEXACT)):
        short = setting._replace(length=min(SHORT_LENGTH, setting.length), batch_size=1)
        outcome = _compare(model, backend, short, is_quick=True)
        if not outcome.faults:
            _apply(verdict, model, backend)
            return outcome.shares

    while (outcome := _compare(model, backend, setting)).faults:
        for op, reason in outcome.faults.items():
            _log.warning("%s runs on its reference on %s: %s", op, backend.device, reason)
            backend.fall_back(op, reason)

    verdict = _EXACT
    if backend.exact and model.path == "native" and not outcome.is_invariant:
        backend.tile_rows = TILE_HEIGHTS[0]
        again = _compare(model, backend, setting)
        verdict = _EXACT_IF_SHORT if again.is_invariant and not again.faults else _INEXACT
    _apply(verdict, model, backend)
    if description and not backend.on_reference:  # a fault is looked for again at each start
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(verdict)
    return outcome.shares


def _apply(verdict: str, model: Model, backend: TritonBackend) -> None:
    backend.tile_rows = None
    if not model.collectives.minimum(verdict != _INEXACT):
        backend.exact = False
        _log.warning(
            "The engine is not exact on %s: a trial's logits changed with its schedule, "
            "so a reply can depend on the other requests.",
            backend.device,
        )
    elif verdict == _EXACT_IF_SHORT:
        backend.tile_rows = TILE_HEIGHTS[0]
        _log.warning(
            "Tall and short tiles round differently on %s, so prompts take the slower, short ones.",
            backend.device,
        )


def _compare(
    model: Model, backend: TritonBackend, setting: Setting, is_quick: bool = False
) -> _Outcome:
    """Runs a trial in which every op is compared. All ranks run it together, and agree."""
    trial = Trial(model, setting)
    runner = trial.runner
    comparison = Comparison(runner.cache.memory.values(), model.precision.dtype)
    settled_rows = backend.tile_rows
    backend.comparison = comparison
    try:
        # A real step would need thousands of tokens to take the tallest tiles.
        heights = [settled_rows] if settled_rows or is_quick else TILE_HEIGHTS[:0:-1]
        wholes = []
        for backend.tile_rows in heights:
            wholes.append(logits_of(runner, trial.whole))
        backend.tile_rows = settled_rows
        is_invariant = trial.share_that_differs(wholes[0]) == 0 and torch.equal(
            wholes[0], wholes[-1]
        )

        if isinstance(model, Decoder) and not is_quick:
            runner.passes[0].forward = model.bind(runner.cache.memory, _random_loras(model))
            with_lora, plain = trial.whole[0].sequence, trial.in_steps[0][1].sequence
            with_lora.lora_slot = 1
            logits_of(runner, [Span(each, 0, 6, 7, scored=range(6)) for each in (plain, with_lora)])
    finally:
        backend.comparison = None
        backend.tile_rows = settled_rows

    agree = model.collectives.minimum
    failed = [op for op in OPS if not agree(op not in comparison.faults)]
    faults = {op: comparison.faults.get(op, "it failed on another rank") for op in failed}
    if not faults and not agree(bool(wholes[0].isfinite().all())):
        dtype = str(model.precision.dtype).removeprefix("torch.")
        message = f"the model's logits are not finite in {dtype}: check its weights, or widen dtype"
        raise ModelLoadError(message, "dtype")
    return _Outcome(faults, comparison.shares, bool(agree(is_invariant)))


def _random_loras(model: Decoder) -> Loras:
    """Returns a table whose slot 1 changes one matrix of each shape."""
    assert model.inventory
    matrices = [each for each in model.inventory.made if isinstance(each, list)]
    by_shape = {(each[0].stored.shape, each[0].gated): each for each in matrices}
    generator = torch.Generator().manual_seed(0)
    changes = []
    for matrix in by_shape.values():
        down = torch.randn(_LORA_RANK, matrix[0].inputs, generator=generator)
        up = torch.randn(len(matrix[0].stored), _LORA_RANK, generator=generator)
        scale = _LORA_SCALE / down.numel() ** 0.5
        changes.append(LoraChange(matrix, [LoraTerm(0, down, up, scale)]))
    loras = model.backend.new_loras()
    loras.add(1, changes)
    return loras


def _verdict_path(model: Model, setting: Setting, description: object) -> Path:
    """The name covers the card, torch, Triton, the kernels' source, and the model's formats."""
    made = model.inventory.made if model.inventory else []
    parts: list[Any] = [
        part for each in made for part in (each if isinstance(each, list) else [each])
    ]
    formats = {repr(part.blocks.format) for part in parts if getattr(part, "blocks", None)}
    sources = [path.read_text() for path in sorted(Path(cuda.__file__).parent.glob("*.py"))]
    key = [model.backend.arithmetic, chain.EXPERIMENTAL, sources, description, sorted(formats)]
    key += [model.precision, model.collectives.shard.size, *setting[1:]]
    digest = hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()
    return cache_folder("verdicts") / digest
