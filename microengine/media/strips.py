"""Turns, flattens and shrinks an image a strip at a time, so that no whole copy of it is made."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy
from PIL import ExifTags, Image

from .stopping import Check

_STRIP_PIXELS = 1 << 20

Size = tuple[int, int]  # the width and the height


class Shrinking(NamedTuple):
    """How a model's processor would resize an image."""

    size_for: Callable[[Size], Size]
    resample: int


class _Turn(NamedTuple):
    """What makes a stored image upright."""

    method: Image.Transpose | None = None
    swaps_axes: bool = False
    starts_at_end: bool = False  # whether the top is stored as the last row or column


# By EXIF orientation.
_TURNS = {
    2: _Turn(Image.Transpose.FLIP_LEFT_RIGHT),
    3: _Turn(Image.Transpose.ROTATE_180, starts_at_end=True),
    4: _Turn(Image.Transpose.FLIP_TOP_BOTTOM, starts_at_end=True),
    5: _Turn(Image.Transpose.TRANSPOSE, swaps_axes=True),
    6: _Turn(Image.Transpose.ROTATE_270, swaps_axes=True),
    7: _Turn(Image.Transpose.TRANSVERSE, swaps_axes=True, starts_at_end=True),
    8: _Turn(Image.Transpose.ROTATE_90, swaps_axes=True, starts_at_end=True),
}


def upright_rgb(stored: Image.Image, shrinking: Shrinking | None, check: Check) -> Image.Image:
    """Returns the image upright and in RGB, and no larger than the processor would make it.

    Pillow resizes rows first and columns second, so narrowing each strip gives the same pixels.
    """
    turn = _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1), _Turn())
    size = stored.size
    if turn.swaps_axes:
        size = (stored.height, stored.width)
    width, height = size
    resample = None
    if shrinking:
        width, height = shrinking.size_for(size)
        resample = shrinking.resample

    narrowed = Image.new("RGB", (width, size[1]))
    top = 0
    for strip in _upright_strips(stored, turn, size):
        check()
        narrowed.paste(_on_white(strip).resize((width, strip.height), resample), (0, top))
        top += strip.height
    if height == narrowed.height:
        return narrowed
    return narrowed.resize((width, height), resample)


def _upright_strips(stored: Image.Image, turn: _Turn, size: Size) -> Iterator[Image.Image]:
    """Yields the rows of the upright image, whose size is `size`, in strips from the top."""
    width, height = size
    num_rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, num_rows):
        count = min(num_rows, height - top)
        start = height - top - count if turn.starts_at_end else top
        if turn.swaps_axes:
            strip = stored.crop((start, 0, start + count, width))
        else:
            strip = stored.crop((0, start, width, start + count))
        if turn.method is not None:
            strip = strip.transpose(turn.method)
        yield strip


def _on_white(picture: Image.Image) -> Image.Image:
    """Returns the picture in RGB, with white behind whatever is transparent."""
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        high_bytes = numpy.asarray(picture) >> 8
        picture = Image.fromarray(high_bytes.astype(numpy.uint8))
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture.convert("RGB")
