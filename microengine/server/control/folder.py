"""Keeps what the control routes read inside the one folder that the operator has named."""

import reprlib
from pathlib import Path

from ...errors import InvalidInputError
from ...weights import peft_files
from ...weights.folder import CONFIG_FILE, SCHEME_FILES, WEIGHT_INDEX_FILE, weight_file_names


class ControlFolder:
    """Makes real paths of a client's, which may be absolute or count from the folder.

    A path is judged by where its links and `..` lead. That comes before anything else, so that
    an error does not tell what exists outside.
    """

    def __init__(self, path: Path) -> None:
        self._root = path.resolve()

    def adapter(self, given: str) -> Path:
        """Returns an adapter's folder. Since it exists, it is never taken for a hub name."""
        param = "lora_path"
        folder = self._existing(given, param)
        for name in (peft_files.CONFIG_FILE, peft_files.WEIGHT_FILE):
            self._inside(folder, name, param)
        return folder

    def checkpoint(self, given: str) -> Path:
        """Returns a safetensors file, or a folder of them whose index names no file outside."""
        param = "weights_path"
        path = self._existing(given, param)
        if path.is_dir():
            for name in (CONFIG_FILE, *SCHEME_FILES, WEIGHT_INDEX_FILE):
                self._inside(path, name, param)
            for name in weight_file_names(path):
                self._inside(path, name, param)
        return path

    def _existing(self, given: str, param: str) -> Path:
        path = self._inside(self._root, given, param)
        if not (path.is_dir() or path.is_file()):
            message = f"{param}: control_folder has no file or folder {given!r:.200}"
            raise InvalidInputError(message, param)
        return path

    def _inside(self, folder: Path, name: str, param: str) -> Path:
        try:
            path = (folder / name).resolve()
            # After a loop of links, `resolve` leaves the rest of a path as it was.
            is_inside = path.is_relative_to(self._root) and path == path.resolve()
            if is_inside:
                path.exists()  # which raises if the name is too long
        except (OSError, RuntimeError, ValueError):
            message = f"{param}: {reprlib.repr(name)} is not a path that can be read"
            raise InvalidInputError(message, param) from None
        if not is_inside:
            message = f"{param}: {name!r:.200} leads outside control_folder"
            raise InvalidInputError(message, param)
        return path
