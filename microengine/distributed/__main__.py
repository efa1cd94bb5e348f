"""A rank that `RankProcesses` has started.

Its assignment comes on standard input, and standard output carries only why it failed.
"""

import os
import sys
import threading
import time
import traceback

import msgspec

from ..errors import one_line
from .processes import Assignment


def main() -> None:
    last_words = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    assignment = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Assignment)
    threading.Thread(target=_end_with, args=(assignment.parent_pid,), daemon=True).start()
    try:
        from .launch import follow_as_child

        follow_as_child(assignment)
    except Exception as error:
        time.sleep(1)  # if another rank's death caused this, that is the one to report
        traceback.print_exc()
        os.write(last_words, one_line(error).encode(errors="replace"))
        os._exit(1)


def _end_with(parent_pid: int) -> None:
    """Ends this process when its parent has gone, even by a kill."""
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    main()
