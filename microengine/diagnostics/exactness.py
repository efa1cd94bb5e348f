"""Checks, on the user's own GPU, that scheduling cannot change the answer.

The kernels fix the order of every sum, but that the tensor cores then agree from tile to tile is
a property of each GPU and compiler. So it is tested there, and not assumed.
"""

import functools
import logging
import math
import random

import torch
from torch import Tensor

from microengine_kernels import Backend, cuda, select_backend

from ..config import EngineConfig
from ..core.sampling.sampler import Sampler
from ..core.scheduler.plan import Span
from ..core.scheduler.sequence import Sequence
from ..core.worker.batch_builder import dummy_sequence
from ..core.worker.kv_cache import KVCache
from ..core.worker.runner import ModelRunner, Placement
from ..errors import InvalidInputError, describe
from ..models.collectives import Collectives
from ..models.model import Model
from .self_check import check_matmul

_log = logging.getLogger(__name__)

FULL_BATCH = 256  # sequences, which is enough for attention to stop splitting their keys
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
    """Returns whether scheduling cannot change the model's logits. On a GPU that is tested."""
    if model.path != "native" or not model.backend.exact:
        return False
    if not cuda.runs_triton(placement.device):
        return True
    from microengine_kernels.cuda.backend import TritonBackend

    batch_size = min(config.max_num_seqs, FULL_BATCH)
    trial = functools.partial(
        share_that_differs, model, sampler, placement, config.block_size, batch_size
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
    model: Model, sampler: Sampler, placement: Placement, block_size: int, batch_size: int
) -> float:
    """Returns the share of a text's last logits that change when it is scheduled differently.

    The text is prefilled once whole and alone. It is then prefilled in chunks beside other
    sequences, with drafts, decoding among `batch_size` sequences, and decoding alone.
    """
    token_ids = random.Random(0).choices(range(_TRIAL_IDS), k=_LENGTH)
    runner, (alone, disturbed) = scratch_runner(
        model, sampler, placement, block_size, [token_ids, token_ids]
    )
    other = dummy_sequence(_LENGTH, runner.cache)
    decode = Span(other, start=0, end=1, length=1)

    first = _LENGTH - _NUM_COMPARED
    whole = Span(alone, 0, _LENGTH, _LENGTH + 1, scored=range(first, _LENGTH))
    expected = _logits(runner, [whole])

    # Positions past `length` count as drafts. The compared text goes last, so its rows move.
    steps = [
        [Span(other, 0, 5, 9), Span(disturbed, 0, _FIRST_CHUNK, _LENGTH)],
        [decode, Span(disturbed, _FIRST_CHUNK, first + 1, first + 1)],
        [decode, Span(disturbed, first + 1, first + 4, first + 2)],
        [*[decode] * (batch_size - 1), Span(disturbed, first + 4, first + 5, first + 5)],
        [Span(disturbed, first + 5, first + 6, first + 6)],
    ]
    rows = []
    for plan in steps:
        logits = _logits(runner, plan)
        rows.append(logits[len(logits) - len(plan[-1].sampled_positions) :])
    same = torch.isclose(torch.cat(rows), expected, rtol=0, atol=0, equal_nan=True)
    return 1 - same.double().mean().item()


def scratch_runner(
    model: Model, sampler: Sampler, placement: Placement, block_size: int, texts: list[list[int]]
) -> tuple[ModelRunner, list[Sequence]]:
    """Returns a runner whose cache holds these texts and no more, and a sequence for each."""
    num_blocks = len(texts) * math.ceil(max(map(len, texts)) / block_size)
    cache = KVCache([model], num_blocks, block_size, num_state_slots=len(texts))
    sequences = [Sequence(token_ids, max_length=len(token_ids) + 1) for token_ids in texts]
    for slot, sequence in enumerate(sequences):
        sequence.state_slot = slot
        sequence.blocks = list(range(slot, num_blocks, len(texts)))
    return ModelRunner(model, cache, sampler, placement), sequences


def _logits(runner: ModelRunner, plan: list[Span[Sequence]]) -> Tensor:
    return runner.forward(runner.build_batch(plan)).to("cpu", copy=True)
