"""Our paged attention, as an attention function of transformers'."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from microengine_kernels.cpu.backend import CpuBackend
from microengine_kernels.interface import Backend, LayerCache
from microengine_kernels.reference.backend import ReferenceBackend

IMPLEMENTATION = "microengine"


class AttentionLayer(NamedTuple):
    kv_heads: int
    width: int  # of a cached key or value; the narrower is padded
    window: int | None
    softcap: float | None


class Probe:
    """Stands in for a step, to learn each layer's shape from the tensors that reach it."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, AttentionLayer] = {}

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        for name in ("s_aux", "position_bias", "head_mask", "alibi"):
            if options.get(name) is not None:
                raise ValueError(
                    f"its attention takes {name} ({'sinks' if name == 's_aux' else 'a bias'})"
                )
        if (
            not options.get("is_causal", getattr(module, "is_causal", True))
            or module in self.layers
        ):
            raise ValueError("its attention is not causal, or runs twice in a step")
        width = max(key.shape[-1], value.shape[-1])
        shape = AttentionLayer(
            key.shape[1], width + width % 2, options.get("sliding_window"), options.get("softcap")
        )
        self.layers[module] = shape
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])


class PagedCaches:
    def __init__(
        self,
        layers: dict[nn.Module, AttentionLayer],
        backend: Backend,
        dtype: torch.dtype,
        weights: torch.dtype,
    ):
        """`dtype` is float32, or stands for a 16-bit cache."""
        self.layers, reference = layers, ReferenceBackend(backend.device)
        # The C++ attention has no softcap.
        softcapped = isinstance(backend, CpuBackend) and any(
            layer.softcap for layer in layers.values()
        )
        self.backend = reference if softcapped else backend
        self.dtype = dtype if dtype == torch.float32 else self.backend.half_cache_dtype(weights)
        self.token_bytes = (
            sum(2 * layer.kv_heads * layer.width for layer in layers.values()) * self.dtype.itemsize
        )
        self.caches: dict[nn.Module, LayerCache] = {}

    def allocate(self, num_blocks: int, block_size: int) -> list[LayerCache]:
        for module, layer in self.layers.items():
            self.caches[module] = self.backend.new_cache(
                num_blocks, block_size, layer.kv_heads, layer.width, self.dtype
            )
        return list(self.caches.values())


class Step:
    """One batch, passed down to the layers as a keyword."""

    def __init__(self, batch: Any, caches: PagedCaches) -> None:
        self._caches, self._attend = caches, caches.backend.attender(batch)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        layer, scaling = self._caches.layers[module], options.get("scaling")
        # The kernels scale by the cached width, so any other scale goes into the queries.
        rescale = (query.shape[-1] ** -0.5 if scaling is None else scaling) * layer.width**0.5
        parts = query if abs(rescale - 1) < 1e-9 else query * rescale, key, value
        padded = [
            x if x.shape[-1] == layer.width else functional.pad(x, (0, layer.width - x.shape[-1]))
            for x in parts
        ]
        qkv = torch.cat([x[0].transpose(0, 1) for x in padded], dim=1).contiguous()
        attended: Tensor = self._attend(
            qkv.flatten(1), self._caches.caches[module], layer.width, layer.window, layer.softcap
        )
        return (
            attended.view(len(qkv), -1, layer.width)[None, ..., : value.shape[-1]]
            .to(query.dtype)
            .contiguous()
        )


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: object,
    *,
    step: Step | Probe | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The tensors are `[1, heads, tokens, width]`, already rotated."""
    if step is None:
        raise ValueError("its layers do not pass keywords on to attention")
    if mask is not None:
        raise ValueError("its attention needs a mask of its own")
    return step.attend(module, query, key, value, options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
