"""An engine's cache, as the two ends of a transfer see it from the server's event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

from ..control.control import Control
from ..control.identity import digest_of
from ..control.worker import Tensors
from ..core.request import Request
from ..core.scheduler import sequence
from ..errors import InvalidInputError
from ..hybrid_cache.snapshots import SnapshotPool
from ..threads import ThreadPools
from .copier import BlockCopier, ReadBlocks, WriteBlocks
from .messages import BlockKind, TransferError
from .pinning import BlockPinner, PinnedBlocks

# The most that one read asks for. A copy between steps waits for a step, so it takes more at once.
_PIECE_BYTES_BESIDE_STEPS = 8 << 20
_PIECE_BYTES_BETWEEN_STEPS = 128 << 20

T = TypeVar("T")


class LocalCache:
    def __init__(self, control: Control, threads: ThreadPools) -> None:
        self.core = control.core
        self.pool = self.core.scheduler.pool
        self._control = control
        self._threads = threads
        model = control.worker.runner.model
        if model.inventory is None:
            message = "kv_role needs a native model, and this one runs on transformers' modules"
            raise InvalidInputError(message, "kv_role")
        if not self.pool.caching:
            raise InvalidInputError("kv_role needs prefix caching, which is off", "kv_role")

        self.pinner = BlockPinner(self.pool)
        copier = BlockCopier(control.worker)
        self.block_bytes = {kind: copier.block_bytes(kind) for kind in get_args(BlockKind)}
        # Ranks exchange bytes only between steps, and a GPU's copies would queue behind a step.
        is_alone = model.collectives.shard.size == 1
        self._copies_beside_steps = is_alone and model.backend.device.type == "cpu"
        control.identity.track()
        self._setting = control.identity.setting | {
            "block_size": digest_of(self.pool.block_size),
            "cache layout": digest_of(list(self.block_bytes.values())),
        }

    async def between_steps(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.core.call(work))

    async def on_thread(self, work: Callable[[], T]) -> T:
        return await self._threads.run("kv-transfer", work)

    def identity(self, request: Request, num_tokens: int) -> dict[str, str]:
        """Returns all that the cache of a prompt's first tokens depends on, by name."""
        return self._setting | {
            "weights": self._control.identity.weights(),
            "adapter": request.lora_digest.hex(),
            "prompt": self.pool.keys(prompt_of(request, num_tokens))[-1].hex(),
        }

    def blocks_in_a_piece(self, kind: BlockKind) -> int:
        beside = self._copies_beside_steps
        limit = _PIECE_BYTES_BESIDE_STEPS if beside else _PIECE_BYTES_BETWEEN_STEPS
        return max(1, limit // max(1, self.block_bytes[kind]))

    async def copy(
        self,
        command_type: type[ReadBlocks | WriteBlocks],
        pinned: PinnedBlocks,
        kind: BlockKind,
        indices: Sequence[int],
        tensors: Tensors,
    ) -> Any:
        """Reads or writes some of the pinned blocks."""
        first = 0
        if kind == "states" and isinstance(self.pool, SnapshotPool):
            first = self.pool.first_slot

        def copy() -> Any:
            with pinned.lock:
                self._require_intact(pinned)
                command = command_type(kind, [first + pinned.blocks[kind, i] for i in indices])
                if self._copies_beside_steps:
                    result = command.apply(self._control.worker, tensors)
                else:
                    result = self._control.apply(command, tensors)
                self._require_intact(pinned)  # the engine may have gone to sleep meanwhile
                return result

        return await (self.on_thread if self._copies_beside_steps else self.between_steps)(copy)

    def _require_intact(self, pinned: PinnedBlocks) -> None:
        if not pinned.blocks:
            raise TransferError("not_held", "the lease has ended")
        if pinned.cache_epoch != self.pool.epoch:
            raise TransferError("not_held", "the cache was emptied")


def prompt_of(request: Request, num_tokens: int) -> sequence.Sequence:
    """Returns a sequence with the start of a request's prompt, whose keys any server agrees on."""
    tokens = request.token_ids[:num_tokens]
    prompt = sequence.Sequence(
        tokens, num_tokens, cache_salt=request.cache_salt, media=request.media
    )
    prompt.cache_epoch = 0
    return prompt
