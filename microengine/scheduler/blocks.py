"""Hands out the blocks of the KV cache, and keeps full ones for requests with the same prefix."""

import hashlib
import math
from array import array
from collections import OrderedDict, abc

from .sequence import Sequence

_KEY_BYTES = 32


class BlockPool:
    """Counts who uses each block. A full block that no one uses stays cached until it is needed."""

    def __init__(self, num_blocks: int, block_size: int, caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._caching = caching
        self._num_users: list[int] = []  # of each block that has ever been used
        self._freed: list[int] = []  # unused, and holding nothing of value
        self._evictable: OrderedDict[int, None] = OrderedDict()  # unused but cached, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._promised: dict[bytes, Sequence] = {}  # keys that a running sequence will compute

    @property
    def num_free(self) -> int:
        untouched = self.num_blocks - len(self._num_users)
        return untouched + len(self._freed) + len(self._evictable)

    def find(self, sequence: Sequence) -> list[int] | None:
        """Returns the cached blocks that `sequence` can start from.

        Returns None if it should wait, because another sequence is computing its next block.
        """
        first_logit = sequence.length - 1 - sequence.num_unscored  # which must be computed
        hits: list[int] = []
        for key in self._keys(sequence)[: first_logit // self.block_size]:
            if key in self._block_of:
                hits.append(self._block_of[key])
            elif key in self._promised:
                return None
            else:
                break
        return hits

    def admit(self, sequence: Sequence, hits: abc.Sequence[int], spare: int) -> bool:
        """Gives a waiting sequence the cached `hits`, and new blocks for its other tokens.

        Returns False, and changes nothing, if that would leave fewer than `spare` blocks free.
        """
        shared = sum(self._num_users[block] > 0 for block in hits)
        needed = math.ceil(sequence.length / self.block_size) - shared
        if needed + spare > self.num_free:
            return False
        for block in hits:
            self._evictable.pop(block, None)
            self._num_users[block] += 1
        sequence.blocks = list(hits)
        sequence.num_published = len(hits)
        for key in sequence.block_keys[len(hits) :]:
            self._promised.setdefault(key, sequence)
        return self.reserve(sequence, sequence.length)

    def reserve(self, sequence: Sequence, length: int, spare: int = 0) -> bool:
        """Gives `sequence` blocks for `length` tokens, unless fewer than `spare` would be left."""
        if length <= len(sequence.blocks) * self.block_size:
            return True
        missing = math.ceil(length / self.block_size) - len(sequence.blocks)
        if missing + spare > self.num_free:
            return False
        sequence.blocks += [self._take() for _ in range(missing)]
        return True

    def publish(self, sequence: Sequence, num_committed: int) -> None:
        """Offers the full blocks among the first `num_committed` positions to other sequences."""
        num_full = num_committed // self.block_size
        if num_full <= sequence.num_published or not self._caching:
            return
        keys = self._keys(sequence)
        for index in range(sequence.num_published, num_full):
            key = keys[index]
            self._promised.pop(key, None)
            if key not in self._block_of:
                self._block_of[key] = sequence.blocks[index]
                self._key_of[sequence.blocks[index]] = key
        sequence.num_published = num_full

    def release(self, sequence: Sequence) -> None:
        """Takes back all of a sequence's blocks."""
        for key in sequence.block_keys[sequence.num_published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        # An ending is useless without its beginning, so it is evicted first.
        for block in reversed(sequence.blocks):
            self._num_users[block] -= 1
            if self._num_users[block] > 0:
                continue
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._freed.append(block)
        sequence.blocks = []

    def _take(self) -> int:
        """Returns a freed block, else an untouched one, else the least recently used."""
        if self._freed:
            block = self._freed.pop()
        elif len(self._num_users) < self.num_blocks:
            block = len(self._num_users)
            self._num_users.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._num_users[block] = 1
        return block

    def _keys(self, sequence: Sequence) -> list[bytes]:
        """Returns a key for each full block, which covers the salt and all that precedes it."""
        keys = sequence.block_keys
        if not self._caching:
            return keys
        for index in range(len(keys), len(sequence.token_ids) // self.block_size):
            start = index * self.block_size
            end = start + self.block_size
            parent = keys[-1] if keys else _root_key(sequence.cache_salt)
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
