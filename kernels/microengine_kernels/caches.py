"""Where the engine keeps what it can work out again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "microengine", name)
