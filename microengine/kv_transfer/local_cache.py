"""An engine's cache, as a `KVConnector` sees it from another thread."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, get_args

from ..control.control import Control
from ..control.identity import digest_of
from ..control.worker import Tensors
from ..core.request import Request
from ..core.scheduler import sequence
from ..errors import InvalidInputError
from ..hybrid_cache.snapshots import SnapshotPool
from ..threads.pools import ThreadPools
from .copier import BlockCopier, ReadBlocks, WriteBlocks
from .messages import BlockKind, TransferError
from .pinning import BlockPinner, Part, PinnedBlocks

# The most that one read asks for. A copy between steps waits for a step, so it takes more at once.
_PIECE_BYTES_BESIDE_STEPS = 8 << 20
_PIECE_BYTES_BETWEEN_STEPS = 128 << 20

T = TypeVar("T")


class LocalCache:
    def __init__(self, control: Control, threads: ThreadPools, option: str) -> None:
        """Errors name the `option` that asked for it."""
        self.core = control.core
        self.pool = self.core.scheduler.pool
        self._control = control
        self._threads = threads
        model = control.worker.runner.model
        if model.inventory is None:
            message = f"{option} needs a native model, and this one runs on transformers' modules"
            raise InvalidInputError(message, option)
        if not self.pool.caching:
            raise InvalidInputError(f"{option} needs prefix caching, which is off", option)

        self.pinner = BlockPinner(self.pool)
        copier = BlockCopier(control.worker)
        self.block_bytes = {kind: copier.block_bytes(kind) for kind in get_args(BlockKind)}
        # Ranks exchange bytes only between steps, and a GPU's copies would queue behind a step.
        is_alone = model.collectives.shard.size == 1
        self.copies_beside_steps = is_alone and model.backend.device.type == "cpu"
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

    def fingerprint(self) -> str:
        """Returns a digest of all that a block's bytes depend on, apart from its request."""
        return digest_of([self._setting, self._control.identity.weights()])

    def blocks_in_a_piece(self, kind: BlockKind) -> int:
        beside = self.copies_beside_steps
        limit = _PIECE_BYTES_BESIDE_STEPS if beside else _PIECE_BYTES_BETWEEN_STEPS
        return max(1, limit // max(1, self.block_bytes[kind]))

    async def copy(self, *arguments: Any) -> Any:
        """Does `copy_pinned` on a thread that may."""
        copy = functools.partial(self.copy_pinned, *arguments)
        return await (self.on_thread if self.copies_beside_steps else self.between_steps)(copy)

    def copy_pinned(
        self,
        command_type: type[ReadBlocks | WriteBlocks],
        pinned: PinnedBlocks,
        kind: BlockKind,
        indices: Sequence[int],
        tensors: Tensors,
    ) -> Any:
        """Reads or writes some of the pinned blocks."""
        with pinned.lock:
            self._require_intact(pinned)
            blocks = [pinned.blocks[kind, index] for index in indices]
            result = self.copy_blocks(command_type, kind, blocks, tensors)
            self._require_intact(pinned)  # the engine may have gone to sleep meanwhile
            return result

    def copy_blocks(
        self,
        command_type: type[ReadBlocks | WriteBlocks],
        kind: BlockKind,
        blocks: list[int],
        tensors: Tensors,
    ) -> Any:
        """Call this between steps, unless `copies_beside_steps` and the blocks are pinned."""
        if kind == "states" and isinstance(self.pool, SnapshotPool):
            blocks = [self.pool.first_slot + block for block in blocks]
        command = command_type(kind, blocks)
        if self.copies_beside_steps:
            return command.apply(self._control.worker, tensors)
        return self._control.apply(command, tensors)

    def pieces(self, parts: list[Part]) -> Iterator[tuple[BlockKind, list[int]]]:
        """Groups parts by kind, with no more in a group than one copy should take."""
        for kind in dict.fromkeys(kind for kind, _ in parts):
            indices = [index for its_kind, index in parts if its_kind == kind]
            count = self.blocks_in_a_piece(kind)
            for start in range(0, len(indices), count):
                yield kind, indices[start : start + count]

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
