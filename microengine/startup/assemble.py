"""Makes the core for a loaded model, with the optional parts that its options ask for."""

import time
from collections.abc import Callable

from ..config import EngineConfig
from ..core.engine import EngineCore
from ..core.request import Request
from ..core.scheduler.blocks import BlockPool
from ..core.scheduler.scheduler import Scheduler
from ..diagnostics.trace import Trace
from ..hybrid_cache.snapshots import SnapshotPool
from ..hybrid_cache.windows import WindowedPool
from ..speculation.drafter import DrafterInputs
from ..speculation.drafters import DRAFTERS, BestDrafter
from ..speculation.speculator import CostSpeculator
from .limits import Limits
from .load import LoadedModel


def make_core(
    config: EngineConfig, loaded: LoadedModel, clock: Callable[[], float] = time.perf_counter
) -> EngineCore:
    limits = loaded.limits
    scheduler = Scheduler(
        _make_pool(limits, config.block_size),
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
        accept=Request.accept,
        max_step_ms=config.max_step_ms,
    )
    speculator = None
    if limits.speculation in DRAFTERS:
        given = DrafterInputs(
            scheduler, loaded.runner, loaded.draft_runner, loaded.draft_checkpoint, clock
        )
        count = config.num_speculative_tokens
        drafter = BestDrafter(limits.speculation, given, is_fixed=count is not None)
        speculator = CostSpeculator(drafter, scheduler, count, clock)
    tracer = Trace(config.trace, clock) if config.trace else None
    return EngineCore(scheduler, loaded.runner, speculator, tracer, clock)


def _make_pool(limits: Limits, block_size: int) -> BlockPool:
    num_blocks = limits.num_kv_blocks
    if limits.window_blocks:
        return WindowedPool(num_blocks, block_size, limits.prefix_caching, limits.window_blocks)
    if limits.num_snapshots:
        return SnapshotPool(num_blocks, block_size, limits.num_snapshots, limits.max_num_seqs)
    return BlockPool(num_blocks, block_size, limits.prefix_caching)
