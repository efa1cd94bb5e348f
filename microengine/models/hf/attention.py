"""Our paged attention, as an attention function of transformers'.

The layers are passed a `PagedAttentionFunction` or a `ShapeProbe`, as the keyword `paged`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from microengine_kernels import Backend
from microengine_kernels.settings import Scoring

from ...core.batch import Batch
from ...weights.precision import Precision
from ..cache import Caches, PagedKV

IMPLEMENTATION = "microengine"

# The keywords of transformers' attention functions that ours has no arithmetic for.
_UNSUPPORTED = {
    "s_aux": "sinks",
    "position_bias": "a bias",
    "head_mask": "a bias",
    "alibi": "a bias",
}


class AttentionShape(NamedTuple):
    """What one of the model's attention modules asks for."""

    kv_heads: int
    head_dim: int  # of a cached key or value; the narrower of the two is padded
    window: int | None
    softcap: float | None


class ShapeProbe:
    """Stands in for attention, to learn each module's shape from the tensors that reach it."""

    def __init__(self) -> None:
        self.shapes: dict[nn.Module, AttentionShape] = {}

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        for name, meaning in _UNSUPPORTED.items():
            if options.get(name) is not None:
                raise ValueError(f"its attention takes {name} ({meaning})")
        causal = options.get("is_causal", getattr(module, "is_causal", True))
        if not causal or module in self.shapes:
            raise ValueError("its attention is not causal, or runs twice in a step")

        head_dim = max(key.shape[-1], value.shape[-1])
        self.shapes[module] = AttentionShape(
            kv_heads=key.shape[1],
            head_dim=head_dim + head_dim % 2,
            window=options.get("sliding_window"),
            softcap=options.get("softcap"),
        )
        _, heads, tokens, _ = query.shape
        return query.new_zeros(1, tokens, heads, value.shape[-1])


class AttentionModules:
    """A model's attention modules, and the cache that each declares."""

    def __init__(
        self, shapes: Mapping[nn.Module, AttentionShape], backend: Backend, precision: Precision
    ) -> None:
        self.backend = backend
        self.shapes = shapes
        dtype = precision.cache_dtype(backend)
        self.cache_specs = {
            module: PagedKV(backend, shape.kv_heads, shape.head_dim, dtype)
            for module, shape in shapes.items()
        }


class PagedAttentionFunction:
    """Attends over the paged cache, for one batch."""

    def __init__(self, modules: AttentionModules, caches: Caches, batch: Batch) -> None:
        self._modules = modules
        self._caches = caches
        self._attend = modules.backend.attender(batch)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        shape = self._modules.shapes[module]
        cache = self._caches[self._modules.cache_specs[module]]
        scaling = options.get("scaling")
        if scaling is None:
            scaling = query.shape[-1] ** -0.5
        scoring = Scoring(window=shape.window, scale=scaling, softcap=shape.softcap)

        parts = [_by_token(x, shape.head_dim) for x in (query, key, value)]
        qkv = torch.cat(parts, dim=1).contiguous().flatten(1)
        attended: Tensor = self._attend(qkv, cache, shape.head_dim, scoring)
        by_head = attended.view(len(qkv), -1, shape.head_dim)
        return by_head[None, ..., : value.shape[-1]].to(query.dtype).contiguous()


def _by_token(x: Tensor, head_dim: int) -> Tensor:
    """Turns `[1, heads, tokens, width]` into `[tokens, heads, head_dim]`, padded with zeros."""
    if x.shape[-1] < head_dim:
        x = functional.pad(x, (0, head_dim - x.shape[-1]))
    return x[0].transpose(0, 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: object,
    *,
    paged: PagedAttentionFunction | ShapeProbe | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, tokens, width]` tensors that are already rotated."""
    if paged is None:
        raise ValueError("its layers do not pass keywords on to attention")
    if mask is not None:
        raise ValueError("its attention needs a mask of its own")
    return paged.attend(module, query, key, value, options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
