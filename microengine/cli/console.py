"""What the commands share in printing."""

import io
import sys

from ..outputs import CompletionOutput


def print_error(error: object) -> None:
    """Prints an error as one line on standard error."""
    print(f"microengine: error: {error}", file=sys.stderr)


def escape_unprintable() -> None:
    """Makes standard output escape characters that the locale lacks, since a model may use any."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_delta(delta: CompletionOutput) -> None:
    """Prints a reply's text. Reasoning goes to standard error, so a pipe gets only the answer."""
    print(delta.reasoning, end="", file=sys.stderr, flush=True)
    print(delta.text, end="", flush=True)
