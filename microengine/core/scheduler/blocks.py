"""Hands out the blocks of the KV cache, and keeps full ones for requests with the same prefix."""

import hashlib
import math
from array import array
from collections import abc
from typing import Any, TypeVar

from .allocator import BlockAllocator
from .plan import Span
from .sequence import Sequence

_KEY_BYTES = 32

S = TypeVar("S", bound=Sequence)


class BlockPool:
    """Gives sequences their blocks. A full block that no one uses stays cached until it is needed.

    Models with windows or recurrent state have subclasses, in `hybrid_cache/`.
    """

    def __init__(self, num_blocks: int, block_size: int, caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.caching = caching
        self.blocks = BlockAllocator(num_blocks)
        self.epoch = 0  # sequences of different epochs share no block
        self.on_cached: list[abc.Callable[[Any, range], None]] = []  # told of new blocks
        self._promised: dict[bytes, Sequence] = {}  # keys that a running sequence will compute

    @property
    def num_free(self) -> int:
        return self.blocks.num_free

    def find(self, sequence: Sequence) -> list[int] | None:
        """Returns the cached blocks that `sequence` can start from.

        Returns None if it should wait, because another sequence is computing its next block.
        """
        first_logit = sequence.length - 1 - sequence.num_unscored  # which must be computed
        hits: list[int] = []
        for key in self.keys(sequence)[: first_logit // self.block_size]:
            if key in self.blocks.block_of:
                hits.append(self.blocks.block_of[key])
            elif key in self._promised:
                return None
            else:
                break
        return hits

    def admit(self, sequence: Sequence, hits: abc.Sequence[int], spare: int) -> bool:
        """Gives a waiting sequence the cached `hits`, and new blocks for its other tokens.

        Returns False, and changes nothing, if that would leave fewer than `spare` blocks free.
        """
        num_blocks = math.ceil(sequence.length / self.block_size)
        shared = sum(map(self.blocks.is_used, hits))
        if num_blocks - shared + spare > self.blocks.num_free:
            return False
        for block in hits:
            self.blocks.share(block)
        sequence.blocks = [*hits, *(self.blocks.take() for _ in range(num_blocks - len(hits)))]
        sequence.num_published = len(hits)
        for key in sequence.block_keys[len(hits) :]:
            self._promised.setdefault(key, sequence)
        return True

    def reserve(self, sequence: Sequence, length: int, spare: int = 0) -> bool:
        """Gives `sequence` blocks for `length` tokens, unless fewer than `spare` would be left."""
        if length <= len(sequence.blocks) * self.block_size:
            return True
        missing = math.ceil(length / self.block_size) - len(sequence.blocks)
        if missing + spare > self.blocks.num_free:
            return False
        sequence.blocks += [self.blocks.take() for _ in range(missing)]
        return True

    def publish(self, sequence: Sequence, num_committed: int) -> None:
        """Offers the full blocks among the first `num_committed` positions to other sequences."""
        num_full = num_committed // self.block_size
        if num_full <= sequence.num_published or not self.caching:
            return
        keys = self.keys(sequence)
        for index in range(sequence.num_published, num_full):
            self._promised.pop(keys[index], None)
            self.blocks.publish(sequence.blocks[index], keys[index])
        for listener in self.on_cached:
            listener(sequence, range(sequence.num_published, num_full))
        sequence.num_published = num_full

    def release(self, sequence: Sequence) -> None:
        """Takes back all of a sequence's blocks."""
        for key in sequence.block_keys[sequence.num_published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        # An ending is useless without its beginning, so it is evicted first.
        for block in reversed(sequence.blocks):
            self.blocks.release(block)
        sequence.blocks = []

    def reset_cache(self) -> None:
        """Empties the cache. A new epoch also hides what running sequences will yet publish."""
        self.epoch += 1
        for key in list(self.blocks.block_of):
            self.blocks.forget(key)

    # Only the subclasses have anything to do in the next four.

    def chunk_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Returns where a chunk that could reach `end` should stop."""
        return end

    def prepare(self, plan: list[Span[S]]) -> list[Span[S]]:
        """Gives spans whatever else they need for their step. It is safe to repeat."""
        return plan

    def keep_state(self, span: Span[Sequence], positions: range) -> None:
        """Keeps the state that a committed span saved, which can resume at these positions."""

    def take_back(self, sequence: Sequence) -> None:
        """Frees what was prepared for positions past `num_computed`."""

    def keys(self, sequence: Sequence) -> list[bytes]:
        """Returns a key for each full block, which covers the salt and all that precedes it."""
        keys = sequence.block_keys
        if sequence.cache_epoch is None:
            sequence.cache_epoch = self.epoch
        if not self.caching:
            return keys
        for index in range(len(keys), len(sequence.token_ids) // self.block_size):
            start = index * self.block_size
            end = start + self.block_size
            parent = keys[-1] if keys else _root_key(sequence.cache_salt) + _weights_key(sequence)
            tokens = array("I", sequence.token_ids[start:end])
            content = parent + tokens.tobytes()
            if sequence.media:
                content += b"".join(sequence.media.digests[sequence.media.within(start, end)])
            keys.append(hashlib.blake2b(content, digest_size=_KEY_BYTES).digest())
        return keys


def _root_key(salt: str | None) -> bytes:
    """Returns the first block's parent. It is personalised, so no salt can stand for a block."""
    message = b""
    if salt is not None:
        message = b"+" + salt.encode(errors="surrogatepass")
    return hashlib.blake2b(message, digest_size=_KEY_BYTES, person=b"salt").digest()


def _weights_key(sequence: Sequence) -> bytes:
    """Returns what stands for the weights and the adapter that a sequence runs on."""
    message = b"%a:%b" % (sequence.cache_epoch, sequence.lora_digest)
    return hashlib.blake2b(message, digest_size=_KEY_BYTES).digest()
