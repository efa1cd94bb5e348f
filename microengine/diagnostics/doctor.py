"""The checks of `microengine doctor`. They need no model's files."""

import functools
import math
from collections import abc
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig

from microengine_kernels import Backend, select_backend
from microengine_kernels.transfer import HOST

from ..core.sampling.sampler import Sampler
from ..core.scheduler.plan import Span
from ..core.worker.runner import Placement
from ..errors import describe
from ..models.collectives import Collectives
from ..models.decoder import Decoder
from ..models.registry import family_of
from ..weights.loader import Loader
from ..weights.precision import Precision
from ..weights.shard import Shard
from ..weights.source import Source
from .self_check import sampler_fault
from .trial import Setting, Trial, logits_of

_VOCAB_SIZE = 1000
_SAMPLER_VOCAB_SIZE = 5003
_BLOCK_SIZE = 16
_CPU_LENGTH = 150
# The logits of the usual row may err by this many roundings, to their type and in their sums.
_ROUNDINGS = 8
_SUM_ROUNDINGS = 1024

_SIZES = {
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_DELTA_NET = {
    "layer_types": ["linear_attention"],
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": None}


class _Case(NamedTuple):
    model_type: str
    config: dict[str, Any]
    is_quantized: bool = False


CASES = {
    "dense": _Case("qwen3", {}),
    "int4": _Case("qwen3", {}, is_quantized=True),
    "experts": _Case("qwen3_moe", _EXPERTS),
    "DeltaNet": _Case("qwen3_5_text", _DELTA_NET),
    "latent attention": _Case("deepseek_v3", _LATENT),
}


class Finding(NamedTuple):
    subject: str
    is_right: bool
    detail: str


def findings(placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    """Checks a small random model of each kind of layer, and the sampler."""
    for name, case in CASES.items():
        try:
            for subject, is_right, detail in _check_model(case, placement, dtype):
                yield Finding(f"{name}, {subject}", is_right, detail)
        except Exception as error:  # a broken kernel or driver may raise anything
            yield Finding(name, False, describe(error))

    size = _SAMPLER_VOCAB_SIZE
    given = (size, placement.cpu_kernels, placement.device, placement.offload)
    ours = functools.partial(Sampler, *given, triton=placement.triton)
    reference = Sampler(size, None, HOST, offload=False, triton=False)
    fault = sampler_fault(ours, reference, size, placement.device, dtype)
    yield Finding("sampler", fault is None, fault or "the reference's tokens and logprobs")


def _check_model(case: _Case, placement: Placement, dtype: torch.dtype) -> Iterator[Finding]:
    backend = select_backend(placement.device, placement.cpu_kernels, triton=placement.triton)
    model = _random_decoder(case, backend, dtype, run_in=dtype)
    setting = Setting(placement, _BLOCK_SIZE)
    if placement.device == HOST:
        setting = setting._replace(length=_CPU_LENGTH)
    promises_exactness = backend.exact
    if backend.name == "triton":
        from .kernel_check import check_kernels

        shares = check_kernels(model, setting)
        faults = backend.on_reference
        detail = f"at worst {max(shares.values(), default=0):.0%} of the error allowed"
        reasons = "; ".join(f"{op}: {reason}" for op, reason in faults.items())
        yield Finding("each op", not faults, reasons or detail)

    reference = select_backend(HOST, None, triton=False)
    on_host = setting._replace(placement=Placement(HOST, False, placement.num_threads, None))
    expected = _all_logits(_random_decoder(case, reference, dtype, torch.float32), on_host)
    errors = (_all_logits(model, setting) - expected).norm(dim=1) / expected.norm(dim=1)
    error = errors.median()  # since a rounding may give a row other experts
    if case.is_quantized and dtype == torch.float32:
        dtype = torch.float16  # a CPU rounds such a matrix's inputs to 16 bits
    bound = _ROUNDINGS * torch.finfo(dtype).eps + _SUM_ROUNDINGS * torch.finfo(torch.float32).eps
    yield Finding("logits", bool(error <= bound / 2), f"error {error:.1e}, at most {bound / 2:.2g}")

    if promises_exactness:
        share = Trial(model, setting).share_that_differs()
        yield Finding("alone and batched", share == 0, f"{share:.0%} of the logits differ")


def _all_logits(model: Decoder, setting: Setting) -> Tensor:
    trial = Trial(model, setting)
    text = trial.whole[0].sequence
    length = setting.length
    return logits_of(trial.runner, [Span(text, 0, length, length + 1, scored=range(length))])


def _random_decoder(
    case: _Case, backend: Backend, dtype: torch.dtype, run_in: torch.dtype
) -> Decoder:
    """Returns a model whose seeded weights are rounded to `dtype`."""
    describe_family = family_of(case.model_type).describe
    assert describe_family
    spec = describe_family(AutoConfig.for_model(case.model_type, **_SIZES | case.config))
    quantization: Literal["int4"] | None = "int4" if case.is_quantized else None
    precision = Precision(run_in, quantization, run_in == torch.float32, allows_bytes=False)
    loader = Loader(_RandomSource(dtype), precision, backend, Shard())
    model = Decoder(spec, loader, Collectives())
    model.inventory = loader.inventory
    return model


class _RandomSource(Source):
    """A checkpoint that has every tensor, with values that keep activations near 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def check(self, name: str, shape: abc.Sequence[int]) -> None:
        """Any name and any shape will do."""

    def bytes_in_memory(self, precision: Precision) -> int:
        return 0  # nothing is stored

    def read(self, name: str, shape: abc.Sequence[int]) -> Tensor:
        noise = torch.randn(*shape, generator=self._generator) / math.sqrt(shape[-1])
        return (1 + noise if len(shape) == 1 else noise).to(self._dtype)
