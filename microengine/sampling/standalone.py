"""The sampler's functions for any logits, with no engine."""

import functools
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from microengine_kernels import CpuKernels, available_instruction_sets
from microengine_kernels import sampling as ops
from microengine_kernels.reference import sampling as sampling_reference
from microengine_kernels.rows import SamplingRows
from microengine_kernels.transfer import send

from ..config import as_list, token_ids
from ..errors import InvalidInputError
from .hooks import run_hooks
from .masks import Masks
from .params import SamplingParams, check_ids
from .rows import Draw, RowPacker
from .state import SamplingState

Params = SamplingParams | Sequence[SamplingParams]
Histories = Sequence[Sequence[int]] | None


@torch.no_grad()
def apply_penalties(
    logits: Tensor,
    params: Params,
    prompt_token_ids: Histories = None,
    output_token_ids: Histories = None,
) -> Tensor:
    """Applies the repetition, frequency and presence penalties to `[rows, vocabulary]` logits in place."""
    draws = []
    for row_params, prompt, output in _checked_rows(
        logits, params, prompt_token_ids, output_token_ids
    ):
        penalties = {
            name: getattr(row_params, name)
            for name in row_params.__struct_fields__
            if "_penalty" in name
        }
        draws.append(_draw(SamplingParams(**penalties), prompt, output, logits.shape[1]))
    if any(
        stride == 0 and size > 1 for stride, size in zip(logits.stride(), logits.shape, strict=True)
    ):
        raise InvalidInputError(
            "logits is an expanded view whose elements share memory: clone it first", "logits"
        )
    sampling_reference.penalize(logits, _rows(draws, logits.device))
    return logits


@torch.no_grad()
def sample(
    logits: Tensor,
    params: Params,
    prompt_token_ids: Histories = None,
    output_token_ids: Histories = None,
) -> Tensor:
    """An int64 id for each row, on the logits' device: -1 where a row holds NaN or +inf, or allows no token."""
    rows = _checked_rows(logits, params, prompt_token_ids, output_token_ids)
    draws = [_draw(*row, logits.shape[1]) for row in rows]
    if not draws:
        return logits.new_empty(0, dtype=torch.int64)
    if any(state.params.logits_processors for state, _ in draws):
        logits = run_hooks(logits, draws)
        if error := next((state.error for state, _ in draws if state.error), None):
            raise InvalidInputError(error, "logits_processors")
    kernels = _cpu_kernels(torch.get_num_threads()) if logits.is_cpu else None
    return ops.sample(logits, _rows(draws, logits.device), kernels).long()


@functools.lru_cache(maxsize=1)
def _cpu_kernels(num_threads: int) -> CpuKernels | None:
    return next((CpuKernels(name, num_threads) for name in available_instruction_sets()), None)


def _checked_rows(
    logits: Tensor, params: Params, prompts: Histories, outputs: Histories
) -> list[tuple[SamplingParams, list[int], list[int]]]:
    if not (
        isinstance(logits, Tensor)
        and logits.dim() == 2
        and logits.is_floating_point()
        and logits.shape[1]
    ):
        got = (
            f"{logits.dtype} {tuple(logits.shape)}"
            if isinstance(logits, Tensor)
            else reprlib.repr(logits)
        )
        raise InvalidInputError(
            f"logits must be a floating-point tensor of [rows, vocabulary], got {got}", "logits"
        )
    num_rows, size = logits.shape

    def each(name: str, given: Any, kind: type) -> list[Any]:
        entries = (
            [as_list(entry) for entry in given]
            if isinstance(given := as_list(given), list)
            else None
        )
        if (
            entries is None
            or len(entries) != num_rows
            or not all(isinstance(entry, kind) for entry in entries)
        ):
            raise InvalidInputError(
                f"{name} must hold a {kind.__name__} for each of the {num_rows} rows, got {reprlib.repr(given)}",
                name,
            )
        return entries

    def histories(name: str, given: Histories) -> list[list[int]]:
        return [
            token_ids(ids, size, name)
            for ids in each(name, [[]] * num_rows if given is None else given, list)
        ]

    listed = each(
        "params",
        [params] * num_rows if isinstance(params, SamplingParams) else params,
        SamplingParams,
    )
    return list(
        zip(
            listed,
            histories("prompt_token_ids", prompts),
            histories("output_token_ids", outputs),
            strict=True,
        )
    )


def _draw(params: SamplingParams, prompt: list[int], output: list[int], size: int) -> Draw:
    for name in ("bad_words", "structured_outputs"):
        if getattr(params, name):
            raise InvalidInputError(
                f"{name} needs a tokenizer, so only an engine can apply it", name
            )
    if params.n != 1:
        raise InvalidInputError(
            f"n={params.n} needs an engine: sample draws one id for each row", "n"
        )
    check_ids(params, size)
    state = SamplingState(
        params, prompt, Masks.of(params, size, frozenset(params.stop_token_ids or ()))
    )
    for token in output:
        state.record(token)
    return state, ()


def _rows(draws: Sequence[Draw], device: torch.device) -> SamplingRows:
    packer = RowPacker(device)
    packed = packer.pack(draws)
    return packer.unpack(packed, send(packed.parts, device))
