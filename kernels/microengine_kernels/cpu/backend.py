"""The backend that runs a model on the C++ kernels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..formats import Weight, kv_token_bytes, runs_of_one_kind
from ..interface import Attender, Batch, Loras, Ops, Projection
from .eager import EagerAttender, EagerOps
from .layouts import PackedMatrix, PackedParts, PagedCache, pack_matrix
from .loras import CpuLoras
from .native import CpuKernels
from .pages import Arena, reserve
from .recording import Buffer
from .replay import Replay

# The start of each layer's cache is on small pages, so that one short request takes little memory.
_CACHE_BYTES_ON_SMALL_PAGES = 1 << 20


class CpuBackend:
    """Implements `Backend` with the C++ kernels of one instruction set."""

    device = torch.device("cpu")
    exact = True
    arithmetic = "cpu-1"  # for every instruction set; a change to any result's bits needs a new one

    def __init__(self, kernels: CpuKernels) -> None:
        self.name = kernels.instruction_set
        self.kernels = kernels
        self.on_reference: dict[str, str] = {}
        self.panel: int = kernels.module.PANEL  # the columns that a matrix stores together
        self._arena = Arena()
        self._eager = EagerOps(kernels)

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, gated: bool = False
    ) -> PackedParts:
        """Joins `[outputs, inputs]` weights into one matrix, in the kernels' layout."""
        runs = runs_of_one_kind(weights, bias, gated)
        return [pack_matrix(self.kernels, self._arena, *run, gated=gated) for run in runs]

    def pack_stack(
        self, projections: Iterable[Projection], *, gated: bool = False
    ) -> list[PackedMatrix]:
        return [part for each in projections for part in self.pack(*each, gated=gated)]

    def half_cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """Returns the 16-bit type of the KV cache that goes with such weights."""
        return torch.int16

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> PagedCache:
        """Allocates one layer's keys and values, which take no room until they are written."""
        module = self.kernels.module
        kv_width = kv_heads * head_dim
        size = blocks * block_size * kv_token_bytes(kv_heads, head_dim, dtype)
        memory = reserve(
            size + module.CACHE_SLACK * dtype.itemsize, huge_from=_CACHE_BYTES_ON_SMALL_PAGES
        )

        layout = module.KVCache(
            data=memory.data_ptr(),
            dtype=self.kernels.dtypes[dtype],
            num_blocks=blocks,
            kv_heads=kv_heads,
            block_size=block_size,
            head_dim=head_dim,
        )
        return PagedCache(layout=layout, memory=memory.view(dtype), kv_width=kv_width)

    def multiply(self, x: Tensor, matrix: PackedParts) -> Tensor:
        """Returns `x @ matrix.T` in float32, at once and not as part of a recording."""
        (whole,) = matrix
        return self._eager.multiply(x, whole)

    def attender(self, batch: Batch) -> Attender:
        """Returns a function that attends over `batch`, on plain tensors."""
        return EagerAttender(self.kernels, self._eager, batch)

    def new_loras(self) -> Loras:
        return CpuLoras(self.kernels)

    def compile(
        self, forward: Callable[[Ops], Buffer], loras: Loras | None = None
    ) -> Callable[[Batch], Tensor]:
        """Records `forward`, and returns a function that replays it on a batch."""
        return Replay(self.kernels, forward, loras)
