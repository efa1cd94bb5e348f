"""What the engine raises. The kind of an error, and never its text, says how to handle it."""

import difflib
import re
from collections.abc import Iterable

_LONGEST_NAME = 100  # a longer one is near to none, and comparing it would take long
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")


class InvalidInputError(ValueError):
    """The engine refuses some input. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidInputError):
    """A prompt that does not fit the model's context or the KV pool."""


class ModelLoadError(InvalidInputError):
    """A model that is missing, gated, damaged or not supported."""


class RequestFailedError(RuntimeError):
    """A request that was valid could not be finished."""


class EngineStoppedError(RequestFailedError):
    """The engine has stopped, so the client should try another."""


class EngineUnavailableError(RequestFailedError):
    """The engine is asleep, or was paused, so the client should try again later."""


def one_line(error: BaseException) -> str:
    """Returns the gist of a library's error, for quoting in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def describe(error: BaseException) -> str:
    """Returns an unexpected error's type and gist."""
    return f"{type(error).__name__}: {one_line(error)}"


def meant_by(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name of which this is a slip: a word is mistyped, added or left out.

    Both ends must be alike, since `ctx_size` has nothing to do with `block_size`.
    """
    given = _words(name[:_LONGEST_NAME])

    def is_slip_for(words: list[str]) -> bool:
        fewer, more = sorted([given, words], key=len)
        if "".join(fewer) == "".join(more):
            return True
        if len(fewer) == len(more):
            return all(map(_are_alike, fewer, more))
        inner = [more[:index] + more[index + 1 :] for index in range(1, len(more) - 1)]
        return fewer in inner

    slips = sorted(each for each in known if is_slip_for(_words(each)))
    return next(iter(difflib.get_close_matches(name, slips, n=1, cutoff=0)), None)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _are_alike(one: str, other: str) -> bool:
    return len(one) == len(other) == 1 or difflib.SequenceMatcher(None, one, other).ratio() >= 0.75
