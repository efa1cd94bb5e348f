"""What the commands share in printing."""

import io
import sys


def print_error(error: object) -> None:
    """Prints an error as one line on standard error."""
    print(f"microengine: error: {error}", file=sys.stderr)


def escape_unprintable() -> None:
    """Makes standard output escape characters that the locale lacks, since a model may use any."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
