"""A folder of entries, each a safetensors file, within a size that several processes keep to."""

import contextlib
import fcntl
import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ..errors import InvalidInputError

_SUFFIX = ".safetensors"
_CHECKSUM_BYTES = 4
_LEFT_BY_EVICTION = 0.9  # of the limit, so that the folder is seldom listed
_TOTAL_FILE = "microengine-total"  # the entries' bytes, or more


class CacheFolder:
    """An entry's name says what it holds, so a reader needs no lock. It trusts only a checksum."""

    def __init__(self, path: str, max_bytes: int) -> None:
        self.path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._has_counted = False
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise InvalidInputError(f"prefix_cache_dir {path} is not a folder", "prefix_cache_dir")

    def has(self, key: str, size: int) -> bool:
        """Returns whether an entry with this much content seems to be there."""
        try:
            stat = os.lstat(self._file(key))
        except OSError:
            return False
        # Another user's file could hold anything under a right checksum.
        return stat.st_size == _file_size(size) and stat.st_uid == os.geteuid()

    def read(self, key: str, content: memoryview) -> bool:
        """Fills `content`, and returns whether it is right. A damaged entry is removed."""
        size = len(content)
        header = _header(size)
        with contextlib.suppress(OSError):
            with open(self._file(key), "rb") as file:
                is_whole = file.read(len(header)) == header and file.readinto(content) == size
                if is_whole and file.read(_CHECKSUM_BYTES + 1) == _checksum(key, content):
                    return True
            os.unlink(self._file(key))
        return False

    def write(self, key: str, content: memoryview) -> bool:
        """Returns whether it added the entry. It raises OSError if the disk does."""
        size = _file_size(len(content))
        if size > self._max_bytes or self.has(key, len(content)):
            return False
        parts: list[bytes | memoryview] = [_header(len(content)), content, _checksum(key, content)]
        with self._locked() as total_file:
            self._make_room(size, total_file)
            path = self._file(key)
            with contextlib.suppress(FileNotFoundError):  # a writer may have been killed
                os.unlink(path)
            try:
                with open(path, "xb", opener=_for_owner) as file:
                    file.writelines(parts)
            except OSError:
                Path(path).unlink(missing_ok=True)
                raise
        return True

    def touch(self, keys: Sequence[str]) -> None:
        """Marks entries as used. The last goes first, since an ending needs its beginning."""
        now = time.time_ns()
        for index, key in enumerate(keys):
            with contextlib.suppress(OSError):
                used_at = now + 1000 * (len(keys) - index)
                os.utime(self._file(key), ns=(used_at, used_at), follow_symlinks=False)

    def clear(self) -> None:
        with self._locked():
            self._evict_down_to(0)
            self._has_counted = False

    def _file(self, key: str) -> str:
        return f"{self.path}/{_signed(key)}{_SUFFIX}"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = _for_owner(str(self.path / _TOTAL_FILE), os.O_RDWR | os.O_CREAT)
        with open(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _make_room(self, size: int, total_file: BinaryIO) -> None:
        """Counts an entry before it is written, so that a kill cannot leave the total too low."""
        text = total_file.read(99).decode("ascii", "replace")
        is_known = self._has_counted and _is_signed(text)
        total = int(text.partition("-")[0]) if is_known else self._evict_down_to(self._max_bytes)
        if total + size > self._max_bytes:
            left = min(self._max_bytes - size, int(_LEFT_BY_EVICTION * self._max_bytes))
            total = self._evict_down_to(left)
        self._has_counted = True
        total_file.seek(0)
        total_file.truncate(total_file.write(_signed(f"{total + size:020}").encode()))

    def _evict_down_to(self, limit: int) -> int:
        """Removes the least recently used entries, and returns the size of the rest."""
        entries = []
        for entry in os.scandir(self.path):
            if entry.name.endswith(_SUFFIX) and _is_signed(entry.name.removesuffix(_SUFFIX)):
                with contextlib.suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    if entry.is_file(follow_symlinks=False) and stat.st_uid == os.geteuid():
                        entries.append((stat.st_mtime_ns, stat.st_size, entry.path))
        entries.sort(reverse=True)
        total = sum(size for _, size, _ in entries)
        while entries and (total > limit or limit == 0):
            _, size, path = entries.pop()
            Path(path).unlink(missing_ok=True)
            total -= size
        return total


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _signed(text: str) -> str:
    """Adds a checksum, by which our names are told from those of other files."""
    return f"{text}-{zlib.crc32(text.encode(errors='replace')):08x}"


def _is_signed(text: str) -> bool:
    return text == _signed(text.partition("-")[0])


def _header(size: int) -> bytes:
    """The size decides it, so a file's own is compared and never parsed."""
    spans = {"content": (0, size), "crc32": (size, size + _CHECKSUM_BYTES)}
    tensors = {
        name: {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
        for name, (start, end) in spans.items()
    }
    text = json.dumps(tensors).encode()
    return len(text).to_bytes(8, "little") + text


def _checksum(key: str, content: memoryview) -> bytes:
    """It covers the key too, so that an entry cannot pass under another's name."""
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES, "little")


def _file_size(size: int) -> int:
    return len(_header(size)) + size + _CHECKSUM_BYTES
