"""Keeps the tuner's choices in the user's cache folder, in one file for each GPU and shape."""

import functools
import hashlib
import json
import logging
import tempfile
from pathlib import Path

import torch
import triton

from ..caches import cache_folder
from . import card_name, tiles
from .tiles import BUCKETS, Shape, Tile

_log = logging.getLogger(__name__)

_SOURCES = ("chain.py", "linear.py", "pointwise.py", "tiles.py")
_DIGEST_BYTES = 12


def folder() -> Path:
    return cache_folder("tiles")


def load(device: torch.device, shape: Shape) -> dict[int, Tile]:
    """Returns the stored tile of each bucket that has one. A file that is unfit is ignored."""
    key = _key(device, shape)
    path = _path(key)
    try:
        return _parse(path.read_bytes(), key, shape)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        _log.warning("ignoring the tuned tiles in %s: %s", path, error)
        return {}


def save(device: torch.device, shape: Shape, chosen: dict[int, Tile]) -> None:
    """Replaces the shape's file in one move, so that a reader never sees a part of it."""
    key = _key(device, shape)
    path = _path(key)
    content = {"key": key, "tiles": {bucket: str(chosen[bucket]) for bucket in sorted(chosen)}}

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(json.dumps(content, indent=2))
        draft.replace(path)


def _key(device: torch.device, shape: Shape) -> dict[str, str]:
    return {
        "card": card_name(device) if device.type == "cuda" else device.type,
        "triton": triton.__version__,
        "source": _source_digest(),
        "shape": str(shape),
    }


def _path(key: dict[str, str]) -> Path:
    return folder() / f"{_digest(json.dumps(key).encode())}.json"


@functools.cache
def _source_digest() -> str:
    return _digest(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES))


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).hexdigest()


def _parse(text: bytes, key: dict[str, str], shape: Shape) -> dict[int, Tile]:
    """Raises `ValueError` unless the text has this key, and names only the tuner's candidates."""
    content = json.loads(text)
    if not isinstance(content, dict) or not isinstance(content.get("tiles"), dict):
        raise ValueError("it has no table of tiles")
    if content.get("key") != key:
        raise ValueError("it was written for another card, kernel or shape")

    chosen = {}
    for bucket_name, tile_name in content["tiles"].items():
        bucket = int(bucket_name)
        if bucket not in BUCKETS:
            raise ValueError(f"there is no bucket of {bucket} tokens")
        matches = [tile for tile in tiles.candidates(shape, bucket) if str(tile) == tile_name]
        if not matches:
            raise ValueError(f"its tile for {bucket} tokens is unknown")
        chosen[bucket] = matches[0]
    return chosen
