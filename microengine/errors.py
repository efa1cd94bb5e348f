"""What the engine raises. The kind of an error, and never its text, says how to handle it."""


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
