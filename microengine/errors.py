"""What the engine raises for bad input."""


class InvalidInputError(ValueError):
    """Input that the engine refuses. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidInputError):
    """A prompt that does not fit the model's context or the KV pool."""


class ModelLoadError(InvalidInputError):
    """A model that is missing, gated, damaged or not supported."""


def one_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__
