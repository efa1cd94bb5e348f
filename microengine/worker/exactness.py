"""Checks, on the user's own card, that scheduling cannot change the answer.

The kernels fix the order of every sum, but that the tensor cores then agree from tile to tile is
a property of each card and compiler. So it is tested there, and not assumed.
"""

import functools
import logging
import math
import random

import torch
from torch import Tensor

from microengine_kernels import Backend, cuda, select_backend

from ..config import EngineConfig
from ..errors import InvalidInputError, describe
from ..models.collectives import Collectives
from ..models.model import Model
from ..sampling.sampler import Sampler
from ..scheduler.plan import Span
from ..scheduler.sequence import Sequence
from .batch_builder import dummy_sequence
from .devices import Placement
from .kv_cache import KVCache
from .self_check import check_matmul
from .worker import Worker

_log = logging.getLogger(__name__)

FULL_CROWD = 256  # sequences, which is enough for attention to stop splitting their keys
_LENGTH = 150  # of the trial's text, which spans more than one of attention's pieces
_NUM_COMPARED = 6  # the last positions, whose logits are compared
_FIRST_CHUNK = 37
_TRIAL_IDS = 100  # any vocabulary has this many


def choose_backend(
    placement: Placement, dtype: torch.dtype, exact: bool, collectives: Collectives
) -> Backend:
    """Returns the backend for a model. On CUDA it has our matmul only if that works here."""
    device = placement.device
    if not cuda.runs_triton(device):
        if not exact:
            message = f"exact=False has no effect on {device}: it chooses cuBLAS on a CUDA card"
            raise InvalidInputError(message, "exact")
        return select_backend(device, placement.cpu_kernels)

    if exact:
        fault = _matmul_fault(select_backend(device, None), dtype)
        if fault:
            _log.warning(
                "Our matmul %s on %s, so the engine uses the vendor's and is not exact: a reply "
                "can depend on the other requests. `microengine doctor` shows more.",
                fault,
                device,
            )
        exact = bool(collectives.minimum(int(fault is None)))
    return select_backend(device, None, exact)


def _matmul_fault(backend: Backend, dtype: torch.dtype) -> str | None:
    try:
        for finding in check_matmul(backend, dtype):
            if not finding.ok:
                return f"fails its check ({finding.op}: error {finding.error:.1e})"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may raise anything
        return f"does not compile or run ({describe(error)})"
    return None


def is_exact(model: Model, sampler: Sampler, placement: Placement, config: EngineConfig) -> bool:
    """Returns whether scheduling cannot change the model's logits. On a card that is tested."""
    if model.path != "native" or not model.backend.exact:
        return False
    if not cuda.runs_triton(placement.device):
        return True
    from microengine_kernels.cuda.backend import TritonBackend

    crowd = min(config.max_num_seqs, FULL_CROWD)
    trial = functools.partial(
        share_that_differs, model, sampler, placement, config.block_size, crowd
    )
    if trial() == 0:
        return True

    assert isinstance(model.backend, TritonBackend)
    model.backend.use_short_tiles()
    share = trial()
    if share:
        _log.warning(
            "The engine is not exact on %s: %.2g%% of a trial's logits changed with its "
            "schedule, so a reply can depend on the other requests.",
            placement.device,
            100 * share,
        )
    else:
        _log.warning(
            "Tall and short tiles round differently on %s, so prompts take the slower, short ones.",
            placement.device,
        )
    return share == 0


def share_that_differs(
    model: Model, sampler: Sampler, placement: Placement, block_size: int, crowd: int
) -> float:
    """Returns the share of a text's last logits that change when it is scheduled differently.

    The text is read once whole and alone. It is then read in chunks beside other sequences, with
    drafts, decoding among `crowd` sequences, and decoding alone.
    """
    blocks_each = math.ceil(_LENGTH / block_size)
    cache = KVCache([model], 2 * blocks_each, block_size, num_state_slots=2)
    worker = Worker(model, cache, sampler, placement)
    token_ids = random.Random(0).choices(range(_TRIAL_IDS), k=_LENGTH)
    alone, disturbed = (_sequence(token_ids, slot, blocks_each) for slot in range(2))
    other = dummy_sequence(_LENGTH, cache)
    decode = Span(other, start=0, end=1, length=1)

    first = _LENGTH - _NUM_COMPARED
    whole = Span(alone, 0, _LENGTH, _LENGTH + 1, scored=range(first, _LENGTH))
    expected = _logits(worker, [whole])

    # Positions past `length` count as drafts. The compared text goes last, so its rows move.
    steps = [
        [Span(other, 0, 5, 9), Span(disturbed, 0, _FIRST_CHUNK, _LENGTH)],
        [decode, Span(disturbed, _FIRST_CHUNK, first + 1, first + 1)],
        [decode, Span(disturbed, first + 1, first + 4, first + 2)],
        [*[decode] * (crowd - 1), Span(disturbed, first + 4, first + 5, first + 5)],
        [Span(disturbed, first + 5, first + 6, first + 6)],
    ]
    rows = []
    for plan in steps:
        logits = _logits(worker, plan)
        rows.append(logits[len(logits) - len(plan[-1].drawn) :])
    same = torch.isclose(torch.cat(rows), expected, rtol=0, atol=0, equal_nan=True)
    return 1 - same.double().mean().item()


def _sequence(token_ids: list[int], slot: int, num_blocks: int) -> Sequence:
    sequence = Sequence(token_ids, max_length=len(token_ids) + 1)
    sequence.state_slot = slot
    sequence.blocks = list(range(slot, 2 * num_blocks, 2))
    return sequence


def _logits(worker: Worker, plan: list[Span[Sequence]]) -> Tensor:
    return worker.forward(worker.build_batch(plan)).to("cpu", copy=True)
