"""A rank that `Workers` started. Its assignment comes on stdin, and stdout carries only why it failed."""

import os
import sys
import threading
import time
import traceback

import msgspec

from ..errors import one_line
from .workers import Assignment


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def main() -> None:
    last_words = os.dup(1)
    os.dup2(2, 1)
    assignment = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Assignment)
    threading.Thread(target=_end_with, args=(assignment.parent,), daemon=True).start()
    try:
        from .roles import follow_as_worker

        follow_as_worker(assignment)
    except Exception as error:
        time.sleep(1)  # if another rank's death caused this, that is the one to report
        traceback.print_exc()
        os.write(last_words, one_line(error).encode(errors="replace"))
        os._exit(1)


if __name__ == "__main__":
    main()
