"""The file beside an output that says how its job was run, so that `--resume` mixes nothing."""

import json
import logging
import os
import reprlib
from pathlib import Path
from typing import Any

import msgspec

from ...errors import InvalidInputError
from ..flags import flag_of
from .forms import TABLE_FORMS
from .output import Output
from .settings import CHAT_FILES, ModelDigest
from .source import InputDigest

log = logging.getLogger(__name__)

VERSION = 1
_SUFFIX = ".microengine-job"  # plain ".job" could be the script that submits it


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Manifest(_Versioned, frozen=True):
    model: ModelDigest
    options: dict[str, Any]
    input_format: str  # never "auto"
    input_format_was_guessed: bool
    input: InputDigest | None  # None for a pipe

    def check_input_format(self, form: str) -> None:
        if form != self.input_format and {form, self.input_format} != set(TABLE_FORMS):
            message = f"cannot resume: --input-format was {self.input_format} and is now {form}"
            raise InvalidInputError(message, "input_format")

    def check_options(self, options: dict[str, Any]) -> None:
        """Refuses options that differ from the job's, and names all of them."""
        before = _with_bearing(self.options)
        now = _with_bearing(options)
        differences = [
            f"{flag_of(name)} was {_shown(self.options, name)} and is now {_shown(options, name)}"
            for name in sorted({*before, *now})
            if before.get(name) != now.get(name)
        ]
        if differences:
            raise InvalidInputError(f"cannot resume: {'; '.join(differences)}", "resume")

    def check_model(self, model: ModelDigest) -> None:
        before = self.model.digests
        # A manifest may have no digest of an adapter's chat files, and is then taken on trust.
        names = sorted({*before, *(n for n in model.digests if not n.startswith(CHAT_FILES))})
        different = [name for name in names if before.get(name) != model.digests.get(name)]
        if different:
            raise InvalidInputError(
                f"cannot resume: the model {model.name} differs in its {', '.join(different)} "
                f"from the one that began the job, which was {self.model.name}",
                "model",
            )


def manifest_path(output: Output) -> Path | None:
    """Returns None for a stream. A link, such as /dev/stdout, stands for the file behind it."""
    path = output.path.resolve()
    if not output.is_file or not path.is_file():
        return None
    return path.with_name(path.name + _SUFFIX)


def load_manifest(path: Path) -> Manifest | None:
    """Returns None if there is no such file."""
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).version
        if version == VERSION:
            return msgspec.json.decode(content, type=Manifest)
        problem = f"has version {version}, which needs a newer microengine"
    except FileNotFoundError:
        return None
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        problem = f"is damaged ({error}): delete it to resume with no check of the options"
    raise InvalidInputError(f"cannot resume: {path} {problem}", "resume")


def save_manifest(manifest: Manifest, path: Path) -> None:
    """Replaces the file in one step, so that a kill leaves the old one or the new one."""
    draft = path.with_name(path.name + ".tmp")  # the output's lock keeps other runs away from it
    try:
        with draft.open("w", encoding="ascii") as file:
            print(json.dumps(msgspec.to_builtins(manifest), indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if os.path.lexists(path):  # it would pass for this job's
            raise InvalidInputError(f"cannot write {path}: {error.strerror}", "output") from None
        log.warning("cannot write %s (%s), so --resume cannot check options", path, error.strerror)


def _with_bearing(options: dict[str, Any]) -> dict[str, Any]:
    """Every instruction set gives the same bits, so only the references count as other kernels."""
    return {
        name: each for name, each in options.items() if name != "cpu_kernels" or each == "reference"
    }


def _shown(options: dict[str, Any], name: str) -> str:
    if name not in options:
        return "the default"
    return reprlib.repr(options[name])
