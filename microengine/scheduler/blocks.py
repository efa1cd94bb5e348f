"""Hands out the blocks of the KV pool, and keeps full ones for later requests with the same prefix."""

import hashlib
from array import array
from collections import OrderedDict, abc

from .sequence import Sequence


def _root_key(salt: str | None) -> bytes:
    """Personalised, so that no salt can stand for a chain of blocks."""
    message = b"" if salt is None else b"+" + salt.encode(errors="surrogatepass")
    return hashlib.blake2b(message, digest_size=32, person=b"salt").digest()


class BlockPool:
    """A new block is a freed one, else an untouched one, else the cached one that has gone longest without use."""

    def __init__(self, num_blocks: int, block_size: int, caching: bool = True) -> None:
        self.num_blocks, self.block_size, self._caching = num_blocks, block_size, caching
        self._num_users: list[int] = []  # of each block touched so far
        self._freed: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._promised: dict[
            bytes, Sequence
        ] = {}  # keys that a running sequence has yet to compute

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._num_users) + len(self._freed) + len(self._evictable)

    def find(self, sequence: Sequence) -> list[int] | None:
        """The cached blocks that `sequence` can start from, or None if it should wait for another to add more."""
        usable = (
            sequence.length - 1 - sequence.num_unscored
        ) // self.block_size  # up to the first logit it needs
        hits: list[int] = []
        for key in self._keys(sequence)[:usable]:
            if key not in self._block_of:
                return None if key in self._promised else hits
            hits.append(self._block_of[key])
        return hits

    def admit(self, sequence: Sequence, hits: abc.Sequence[int], spare: int) -> bool:
        """Like `reserve`, for a sequence with no blocks that starts from `hits`."""
        shared = sum(self._num_users[block] > 0 for block in hits)
        if -(-sequence.length // self.block_size) - shared + spare > self.num_free:
            return False
        for block in hits:
            self._evictable.pop(block, None)
            self._num_users[block] += 1
        sequence.blocks, sequence.num_published = list(hits), len(hits)
        for key in sequence.block_keys[len(hits) :]:
            self._promised.setdefault(key, sequence)
        return self.reserve(sequence, sequence.length)

    def reserve(self, sequence: Sequence, length: int, spare: int = 0) -> bool:
        """Gives `sequence` blocks for `length` tokens, unless that would leave fewer than `spare` free."""
        missing = -(-length // self.block_size) - len(sequence.blocks)
        if missing > 0:
            if missing + spare > self.num_free:
                return False
            sequence.blocks += [self._take() for _ in range(missing)]
        return True

    def publish(self, sequence: Sequence, num_committed: int) -> None:
        """Offers the full blocks among the first `num_committed` positions to other sequences."""
        full = num_committed // self.block_size
        if self._caching and full > sequence.num_published:
            new = slice(sequence.num_published, full)
            for key, block in zip(self._keys(sequence)[new], sequence.blocks[new], strict=True):
                self._promised.pop(key, None)
                if self._block_of.setdefault(key, block) == block:
                    self._key_of[block] = key
            sequence.num_published = full

    def release(self, sequence: Sequence) -> None:
        for key in sequence.block_keys[sequence.num_published :]:
            if self._promised.get(key) is sequence:
                del self._promised[key]
        for block in reversed(
            sequence.blocks
        ):  # an ending is useless without its beginning, so it is evicted first
            self._num_users[block] -= 1
            if self._num_users[block] == 0:
                if block in self._key_of:
                    self._evictable[block] = None
                else:
                    self._freed.append(block)
        sequence.blocks = []

    def _take(self) -> int:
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
        """A key for each full block of known tokens. It covers the salt, and every token and medium so far."""
        keys, size = sequence.block_keys, self.block_size
        for index in range(len(keys), len(sequence.token_ids) // size if self._caching else 0):
            parent = keys[-1] if keys else _root_key(sequence.cache_salt)
            tokens = array("I", sequence.token_ids[index * size : (index + 1) * size])
            media = sequence.media
            digests = (
                b"".join(media.digests[media.within(index * size, (index + 1) * size)])
                if media
                else b""
            )
            keys.append(
                hashlib.blake2b(parent + tokens.tobytes() + digests, digest_size=32).digest()
            )
        return keys
