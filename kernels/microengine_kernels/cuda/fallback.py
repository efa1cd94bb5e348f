"""Compares each op's kernel with its reference, and runs the reference where the kernel failed."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor

from ..reference.backend import ReferenceOps
from ..reference.experts import route
from ..settings import Routing
from .ops import TritonOps, settled, value_of

# The references of these give a row the same bits in any batch.
ROW_BY_ROW = ("embed", "rotary", "scale", "soft_cap", "sigmoid_gate", "gated", "to_streams")
# The ops that have kernels. "lora" is `linear` in a pass with adapters.
OPS = (
    *ROW_BY_ROW,
    *("norm", "linear", "lora", "linear_by_head"),
    *("attention", "shared_attention", "indexed_attention", "latent_attention"),
    *("experts", "delta_net", "convolve", "mix_streams", "stream_scores"),
)

_EXACT_INPUTS = ("embed", "rotary")
_LEAST_EPSILON = 1e-4  # float32 sums in another order, and a GPU's quick exponentials, err less
_SENSITIVITY_MARGIN = 2
_NEAR_TIE = 1e-6
_MEASURES = ("a row errs by", "it has a bias of", "its gain errs by")


class MixedOps:
    """Implements `Ops`, by passing each call on."""

    def __init__(
        self,
        kernels: TritonOps,
        references: ReferenceOps,
        on_reference: Container[str],
        comparison: "Comparison | None",
        has_loras: bool,
    ) -> None:
        self._kernels = kernels
        self._references = references
        self._on_reference = on_reference
        self._comparison = comparison
        self._has_loras = has_loras
        self._calls = itertools.count()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        kernel: Callable[..., Any] = getattr(self._kernels, name)
        reference = getattr(self._references, name)
        op = "lora" if name == "linear" and self._has_loras else name
        if name in self._on_reference or op in self._on_reference:
            return functools.partial(_call, reference, settled)
        if self._comparison and name in OPS:
            return functools.partial(self._comparison.run, op, next(self._calls), kernel, reference)
        return kernel


def _call(
    op: Callable[..., Tensor], change: Callable[[Any], Any], *args: Any, **options: Any
) -> Tensor:
    return op(*map(change, args), **{name: change(value) for name, value in options.items()})


class Comparison:
    """Runs each op of some steps on its kernel and on its reference, with the same inputs.

    How far a right kernel may err depends on the inputs: attention's large scores magnify every
    rounding. So the reference runs again on inputs that are a rounding off, and the kernel may err
    twice as much as that does. The first step should be the longest, since it sets those bounds.
    """

    def __init__(self, caches: Iterable[Tensor], dtype: torch.dtype) -> None:
        self.faults: dict[str, str] = {}  # by op
        self.shares: dict[str, float] = {}  # each op's worst error, as a share of its bound
        self._epsilon = max(torch.finfo(dtype).eps, _LEAST_EPSILON)
        # Each run of the reference has its own caches, so a wrong write shows in later steps.
        self._shadows = [{id(each): torch.zeros_like(each) for each in caches} for _ in range(2)]
        # These two are by op, and by the call's place in a step.
        self._row_sizes: dict[tuple[str, int], Tensor] = {}
        self._sensitivities: dict[tuple[str, int], Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def run(
        self,
        op: str,
        index: int,
        kernel: Callable[..., Any],
        reference: Callable[..., Tensor],
        *args: Any,
        **options: Any,
    ) -> Any:
        """Returns the kernel's result or, once that has failed, the reference's."""
        plain, other = (functools.partial(_copy, shadows) for shadows in self._shadows)
        expected = _call(reference, plain, *args, **options)
        if op in self.faults:
            return expected
        first = args[0] if op in _EXACT_INPUTS else self._perturbed(plain(args[0]))
        perturbed = _call(reference, other, first, *args[1:], **options)
        residual = plain(options.get("add_to"))
        rows = _decided_rows(args[1], args[2]) if op == "experts" else slice(None)
        try:
            result = kernel(*args, **options)
            outputs = [each.float() for each in (expected, perturbed, plain(result))]
            if residual is not None:  # which could hide a small term's error
                outputs = [each - residual for each in outputs]
            fault = self._judge((op, index), *(each[rows] for each in outputs))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a driver may raise anything
            reason = str(error).strip().rpartition("\n")[-1]
            fault = f"it does not compile or run ({type(error).__name__}: {reason})"
        if fault is None:
            return result
        self.faults[op] = fault
        return expected

    def _perturbed(self, x: Tensor) -> Tensor:
        """Changes each value by one rounding. A matrix of signs would take long to draw."""
        draw = functools.partial(torch.randint, 2, generator=self._generator, device="cpu")
        flips = draw((len(x), 1)).to(x.device) ^ draw((x.shape[1],)).to(x.device)
        return x.float() * (1 + self._epsilon * (2 * flips - 1))

    def _judge(
        self, call: tuple[str, int], expected: Tensor, perturbed: Tensor, actual: Tensor
    ) -> str | None:
        if not expected.numel() or not expected.isfinite().all():  # that shows in the logits
            return None
        if not actual.isfinite().all():
            return "it gives values that are not finite"

        # A row that happens to be near 0 is measured against the usual row.
        sizes = expected.square().mean(1, keepdim=True).sqrt()
        usual = self._row_sizes.setdefault(call, sizes.median().clamp(min=1e-20))
        sizes = sizes.maximum(usual)
        errors, sensitivity = (
            _measure((each - expected) / sizes, expected / sizes) for each in (actual, perturbed)
        )
        sensitivity = sensitivity.nan_to_num(0, 0).maximum(
            self._sensitivities.get(call, errors * 0)
        )
        self._sensitivities[call] = sensitivity
        bounds = _SENSITIVITY_MARGIN * sensitivity + self._epsilon

        share, worst = (errors / bounds).max(0)
        self.shares[call[0]] = max(self.shares.get(call[0], 0), float(share))
        if share <= 1:
            return None
        return f"{_MEASURES[worst]} {errors[worst]:.1e}, where {bounds[worst]:.1e} is allowed"


def _copy(shadows: dict[int, Tensor], value: Any) -> Any:
    return shadows[id(value)] if id(value) in shadows else value_of(value)


def _measure(errors: Tensor, expected: Tensor) -> Tensor:
    """Returns the `_MEASURES`. Roundings cancel in the last two, so a small bias shows there."""
    worst_row = errors.square().mean(1).max().sqrt()
    return torch.stack([worst_row, errors.mean().abs(), (errors * expected).mean().abs()])


def _decided_rows(logits: Tensor, routing: Routing) -> Tensor:
    """Returns the rows whose choice of experts no rounding can change."""
    tilt = _NEAR_TIE * torch.arange(logits.shape[1], device=logits.device)
    biases = (routing.choice_bias + tilt, routing.choice_bias - tilt)
    one, other = (route(logits, routing._replace(choice_bias=bias))[0] for bias in biases)
    return (one.sort().values == other.sort().values).all(1)
