"""The SHA-256 of weight files. Each is kept on disk, so that a file is read for it only once."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from microengine_kernels.caches import cache_folder

from ..errors import ModelLoadError

_SETTLED_NANOSECONDS = 2 * 10**9  # a file that is newer could change again within its clock's tick
_DIGEST_CHARS = 64


class FileVersion(NamedTuple):
    """A file, and what tells whether it has been written since."""

    path: Path
    state: tuple[int, ...]

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        try:
            stat = path.stat()
        except OSError:
            return cls(path, ())
        return cls(
            path, (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        )


def digest_files(files: Iterable[FileVersion]) -> str:
    """Returns one digest of all. If a file has changed since, it is one that matches nothing."""
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256("".join(pool.map(_digest, files)).encode()).hexdigest()


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ModelLoadError(f"cannot read {path}: {error.strerror}", "model") from None


def _digest(file: FileVersion) -> str:
    name = hashlib.sha256(repr((file.path.resolve(), file.state)).encode()).hexdigest()
    note = cache_folder("digests") / name
    with contextlib.suppress(OSError, UnicodeError):
        if len(known := note.read_text()) == _DIGEST_CHARS:
            return known

    began = time.time_ns()
    digest = file_digest(file.path)
    if FileVersion.of(file.path) != file:
        return os.urandom(_DIGEST_CHARS // 2).hex()
    if began - file.state[-1] > _SETTLED_NANOSECONDS:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
