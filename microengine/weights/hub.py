"""Fetches files from the HuggingFace hub, and says why if that fails."""

import contextlib
import glob
import itertools
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import RepoFile
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ..errors import ModelLoadError, one_line

_log = logging.getLogger(__name__)


# Takes the bytes of some weight files, and a weight's bits if they are dense. It refuses too many.
SizeCheck = Callable[[int, int | None], None]

_COMMIT = re.compile("[0-9a-f]{40}")
_FIRST_RANGE_BYTES = 1 << 16


def commit_of(path: Path) -> str | None:
    """Returns the commit of a folder in the hub's cache."""
    pairs = itertools.pairwise(path.parts)
    commits = (name for parent, name in pairs if parent == "snapshots" and _COMMIT.fullmatch(name))
    return next(commits, None)


class RemoteBytes:
    """A file on the hub, whose start is fetched as far as it is read."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._start = bytearray()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        if span.stop > len(self._start):
            self._fetch(min(self._size, max(2 * span.stop, _FIRST_RANGE_BYTES)))
        return bytes(self._start[span])

    def _fetch(self, end: int) -> None:
        headers = build_hf_headers() | {"Range": f"bytes={len(self._start)}-{end - 1}"}
        with huggingface_hub.get_session().stream("GET", self._url, headers=headers) as response:
            response.raise_for_status()
            if response.status_code != 206:  # a mirror may send all of the file
                self._start.clear()
            for chunk in response.iter_bytes():
                self._start += chunk
                if len(self._start) >= end:
                    return
        raise OSError("the file ends early")


class Repository:
    def __init__(
        self,
        name: str,
        revision: str | None,
        noun: str = "model",
        check_size: SizeCheck | None = None,
    ) -> None:
        """`noun` is what messages call it."""
        self._noun = noun
        self._check_size = check_size
        self.name = name
        self.revision = revision

    @property
    def may_have_moved(self) -> bool:
        """Whether a branch or a tag was asked for. With no revision, any cached commit will do."""
        return self.revision is not None and not _COMMIT.fullmatch(self.revision)

    def cached(self, file: str) -> Path | None:
        """Returns a file's path if it is in the hub's cache. It makes no network call."""
        try:
            path = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        except hub_errors.HFValidationError:
            return None
        return Path(path) if isinstance(path, str) else None

    def cached_folder(self) -> Path | None:
        """Returns the folder of whatever has been downloaded. It makes no network call either."""
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=[], local_files_only=True
            )
        except (hub_errors.HFValidationError, hub_errors.LocalEntryNotFoundError):
            return None
        return Path(folder)

    def known_files(self, folder: Path) -> list[str]:
        """Returns what a cached folder's commit is known to hold. It makes no network call."""
        return self.cached_listing(folder) or [path.name for path in folder.iterdir()]

    def complete(self, folder: Path, files: Iterable[str], expected: Iterable[str]) -> None:
        """Adds to a cached folder those of `files` that its commit has.

        A cache that was filled one file at a time, as transformers and PEFT do, has no list of the
        commit's files. Only the `expected` ones are then asked for.
        """
        listing = self.cached_listing(folder)
        wanted = expected if listing is None else [file for file in files if file in listing]
        for file in wanted:
            try:
                self._fetch_once(file, commit=folder.name)
            except Exception as error:  # the client passes on whatever HTTP or the disk raises
                cache = f"the cache of {self._noun} {self.name!r}"
                reason = one_line(error.__cause__ or error)
                if listing is not None:
                    message = f"{cache} lacks {file}, which could not be downloaded: {reason}"
                    raise ModelLoadError(message, "model") from error
                # The cache may well be whole. A hub that fails once is not waited for again.
                _log.warning("%s has no %s, and the hub may have one: %s", cache, file, reason)
                return

    def pin(self, file: str) -> None:
        """Settles on the commit that serves a file, if there is such a file.

        transformers does so too, and a mirror may list another commit than the one it serves.
        """
        try:
            path = huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
        except hub_errors.RemoteEntryNotFoundError:
            return
        except Exception as error:  # as above
            raise self._error(error) from error
        self.revision = Path(path).parent.name

    def file_sizes(self) -> dict[str, int]:
        try:
            api = huggingface_hub.HfApi()
            tree = api.list_repo_tree(self.name, revision=self.revision, recursive=True)
            return {each.path: each.size for each in tree if isinstance(each, RepoFile)}
        except Exception as error:  # as above
            raise self._error(error) from error

    def file_names(self) -> list[str]:
        return list(self.file_sizes())

    def remote_bytes(self, file: str, size: int) -> RemoteBytes:
        return RemoteBytes(
            huggingface_hub.hf_hub_url(self.name, file, revision=self.revision), size
        )

    def begin_weights(self, names: list[str], bits: int | None, mapped_bytes: int = 0) -> None:
        """Call this before weights are downloaded. `mapped_bytes` of them will take no memory."""
        sizes = self.file_sizes()
        total = sum(sizes.get(name, 0) for name in names)
        if self._check_size:
            self._check_size(max(0, total - mapped_bytes), bits)
        _log.info("downloading %.2f GB of weights", total / 1e9)

    def download(self, names: list[str]) -> Path:
        """Downloads these files, and returns the folder that their names count from."""
        return self._snapshot([glob.escape(name) for name in names], ignored=None)

    def download_top_level(self, patterns: list[str]) -> Path:
        return self._snapshot(patterns, ignored="*/*")

    def cached_listing(self, folder: Path) -> list[str] | None:
        try:
            listing = huggingface_hub.get_cached_repo_tree(self.name, revision=folder.name)
        except hub_errors.CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in listing]

    def _fetch_once(self, file: str, commit: str) -> None:
        """The cache also remembers a file that the hub lacks."""
        if huggingface_hub.try_to_load_from_cache(self.name, file, revision=commit) is None:
            with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
                huggingface_hub.hf_hub_download(self.name, file, revision=commit)

    def _snapshot(self, patterns: list[str], ignored: str | None) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        except Exception as error:  # as above
            raise self._error(error) from error
        return Path(folder)

    def _error(self, error: Exception) -> ModelLoadError:
        param = "model"
        match error:
            case hub_errors.HFValidationError():
                problem = "is neither a folder nor a hub name"
            case hub_errors.GatedRepoError():
                problem = (
                    f"is gated: accept its terms at https://huggingface.co/{self.name}, "
                    "then run `hf auth login` or set HF_TOKEN"
                )
            case hub_errors.RevisionNotFoundError():
                problem = f"has no revision {self.revision!r}"
                param = "revision"
            case hub_errors.RepositoryNotFoundError():
                problem = "was not found as a folder or on the hub (a private one needs HF_TOKEN)"
            case _:
                reason = one_line(error.__cause__ or error)
                problem = f"is not a folder and could not be downloaded: {reason}"
        return ModelLoadError(f"{self._noun} {self.name!r} {problem}", param)
