"""Runs a command for a limited time."""

import os
import signal
import subprocess
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]


def run_until(
    command: list[str], stdin: bytes, stdout: IO[bytes], seconds: float, folder: Path | str
) -> int | None:
    """Returns a command's exit status, or None if it overran and was killed with its children."""
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=stdout, start_new_session=True, cwd=folder
    ) as process:
        try:
            process.communicate(stdin, timeout=seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode
