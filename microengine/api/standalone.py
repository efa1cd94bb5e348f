"""The sampler's functions for any logits, with no engine."""

import functools
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from microengine_kernels import CpuKernels, available_instruction_sets
from microengine_kernels import sampling as ops
from microengine_kernels.reference.sampling import penalize
from microengine_kernels.rows import SamplingRows
from microengine_kernels.transfer import upload

from ..core.sampling.hooks import run_hooks
from ..core.sampling.masks import BannedTokens, Masks
from ..core.sampling.params import SamplingParams
from ..core.sampling.rows import RowPacker, SampledRow
from ..core.sampling.state import SamplingState
from ..errors import InvalidInputError
from ..reply_rules.rules import RuleMaker
from .arguments import as_list, check_ids, token_ids

Params = SamplingParams | Sequence[SamplingParams]
Histories = Sequence[Sequence[int]] | None


class _RowInput(NamedTuple):
    """What the caller gave for one row of logits."""

    params: SamplingParams
    prompt: list[int]
    output: list[int]


@torch.no_grad()
def apply_penalties(
    logits: Tensor,
    params: Params,
    prompt_token_ids: Histories = None,
    output_token_ids: Histories = None,
) -> Tensor:
    """Applies the repetition, frequency and presence penalties, in place.

    `logits` is `[rows, vocabulary]`, and is also returned.
    """
    sampled = []
    for row in _checked_rows(logits, params, prompt_token_ids, output_token_ids):
        penalties = SamplingParams(
            repetition_penalty=row.params.repetition_penalty,
            frequency_penalty=row.params.frequency_penalty,
            presence_penalty=row.params.presence_penalty,
        )
        sampled.append(_sampled_row(row._replace(params=penalties), logits.shape[1]))
    for stride, size in zip(logits.stride(), logits.shape, strict=True):
        if stride == 0 and size > 1:
            message = "logits is an expanded view whose elements share memory: clone it first"
            raise InvalidInputError(message, "logits")
    penalize(logits, _sampling_rows(sampled, logits.device))
    return logits


@torch.no_grad()
def sample(
    logits: Tensor,
    params: Params,
    prompt_token_ids: Histories = None,
    output_token_ids: Histories = None,
) -> Tensor:
    """Samples an int64 id for each row of `[rows, vocabulary]` logits, on their device.

    The id is -1 where a row holds NaN or +inf, or allows no token.
    """
    rows = _checked_rows(logits, params, prompt_token_ids, output_token_ids)
    sampled = [_sampled_row(row, logits.shape[1]) for row in rows]
    if not sampled:
        return logits.new_empty(0, dtype=torch.int64)
    if any(row.params.logits_processors for row in rows):
        logits = run_hooks(logits, sampled)
        for state, _ in sampled:
            if state.error:
                raise InvalidInputError(state.error, "logits_processors")
    kernels = _cpu_kernels(torch.get_num_threads()) if logits.is_cpu else None
    return ops.sample(logits, _sampling_rows(sampled, logits.device), kernels).long()


@functools.lru_cache(maxsize=1)
def _cpu_kernels(num_threads: int) -> CpuKernels | None:
    available = available_instruction_sets()
    return CpuKernels(available[0], num_threads) if available else None


def _checked_rows(
    logits: Tensor, params: Params, prompts: Histories, outputs: Histories
) -> list[_RowInput]:
    _check_logits(logits)
    if isinstance(params, SamplingParams):
        params = [params] * len(logits)
    columns = zip(
        _one_for_each_row("params", params, SamplingParams, len(logits)),
        _histories("prompt_token_ids", prompts, logits),
        _histories("output_token_ids", outputs, logits),
        strict=True,
    )
    return list(map(_RowInput._make, columns))


def _check_logits(logits: object) -> None:
    if not isinstance(logits, Tensor):
        got = reprlib.repr(logits)
    elif logits.dim() != 2 or not logits.is_floating_point() or logits.shape[1] == 0:
        got = f"{logits.dtype} {tuple(logits.shape)}"
    else:
        return
    message = f"logits must be a floating-point tensor of [rows, vocabulary], got {got}"
    raise InvalidInputError(message, "logits")


def _histories(name: str, given: Histories, logits: Tensor) -> list[list[int]]:
    num_rows, size = logits.shape
    if given is None:
        return [[]] * num_rows
    return [token_ids(ids, size, name) for ids in _one_for_each_row(name, given, list, num_rows)]


def _one_for_each_row(name: str, given: Any, kind: type, num_rows: int) -> list[Any]:
    given = as_list(given)
    if isinstance(given, list) and len(given) == num_rows:
        entries = [as_list(entry) for entry in given]
        if all(isinstance(entry, kind) for entry in entries):
            return entries
    raise InvalidInputError(
        f"{name} must hold a {kind.__name__} for each of the {num_rows} rows, "
        f"got {reprlib.repr(given)}",
        name,
    )


def _sampled_row(row: _RowInput, size: int) -> SampledRow:
    params = row.params
    names = ["bad_words", "structured_outputs", "thinking_token_budget"]
    for name in names + ["dry_sequence_breakers"] * bool(params.dry_multiplier):
        if getattr(params, name) not in (None, ()):
            message = f"{name} needs a tokenizer, so only an engine can apply it"
            raise InvalidInputError(message, name)
    if params.n != 1:
        message = f"n={params.n} needs an engine: sample draws one id for each row"
        raise InvalidInputError(message, "n")
    check_ids(params, size)
    masks = None
    if params.allowed_token_ids or params.min_tokens:
        masks = Masks(params, size, frozenset(params.stop_token_ids or ()), BannedTokens())
    state = SamplingState(params, row.prompt, masks)
    for token in row.output:
        state.record(token)
    if params.has_rules:
        state.rules = RuleMaker(None, size).rules(params, row.prompt + row.output, None)
        state.has_extras = True
    return state, ()


def _sampling_rows(sampled: Sequence[SampledRow], device: torch.device) -> SamplingRows:
    packer = RowPacker(device)
    packed = packer.pack(sampled)
    return packer.unpack(packed, upload(packed.arrays, device))
