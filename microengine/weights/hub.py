"""Fetches files from the HuggingFace hub, and says why if that fails."""

import contextlib
import glob
import logging
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import ModelLoadError, one_line

_log = logging.getLogger(__name__)


class Repository:
    def __init__(self, name: str, revision: str | None, noun: str = "model") -> None:
        """`noun` is what messages call it."""
        self._noun = noun
        self.name = name
        self.revision = revision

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
        return self._cached_listing(folder) or [path.name for path in folder.iterdir()]

    def complete(self, folder: Path, files: Iterable[str], expected: Iterable[str]) -> None:
        """Adds to a cached folder those of `files` that its commit has.

        A cache that was filled one file at a time, as transformers and PEFT do, has no list of the
        commit's files. Only the `expected` ones are then asked for.
        """
        listing = self._cached_listing(folder)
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

    def file_names(self) -> list[str]:
        try:
            return huggingface_hub.HfApi().list_repo_files(self.name, revision=self.revision)
        except Exception as error:  # as above
            raise self._error(error) from error

    def download(self, names: list[str]) -> Path:
        """Downloads these files, and returns the folder that their names count from."""
        return self._snapshot([glob.escape(name) for name in names], ignored=None)

    def download_top_level(self, patterns: list[str]) -> Path:
        return self._snapshot(patterns, ignored="*/*")

    def _cached_listing(self, folder: Path) -> list[str] | None:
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
