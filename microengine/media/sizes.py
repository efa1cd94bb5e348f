"""Works out the size that a model's processor gives an image, so that it can be shrunk early."""

import functools
from collections.abc import Callable
from typing import Any

import numpy
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from .strips import Shrinking, Size


def shrinking_of(image_processor: Any, tiles_images: bool) -> Shrinking | None:
    """Returns None if the processor takes images at their own size."""
    if not image_processor.do_resize:
        return None
    rule = _tiled_size if tiles_images else _qwen_size
    size_for = functools.partial(_shrunk, functools.partial(rule, image_processor))
    return Shrinking(size_for=size_for, resample=image_processor.resample)


def _shrunk(rule: Callable[[Size], Size], size: Size) -> Size:
    """Returns the rule's size if that is smaller, and the processor would not resize it again."""
    wanted = rule(size)
    if wanted[0] * wanted[1] < size[0] * size[1] and rule(wanted) == wanted:
        return wanted
    return size


def _tiled_size(image_processor: Any, size: Size) -> Size:
    longest_edge = image_processor.size.longest_edge
    if not longest_edge:
        return size
    shape_only = numpy.empty((0, size[1], size[0]))
    height, width = get_resize_output_image_size(shape_only, longest_edge)
    return width, height


def _qwen_size(image_processor: Any, size: Size) -> Size:
    try:
        height, width = smart_resize(
            height=size[1],
            width=size[0],
            factor=image_processor.patch_size * image_processor.merge_size,
            min_pixels=image_processor.size.shortest_edge,
            max_pixels=image_processor.size.longest_edge,
        )
    except ValueError:  # too narrow a shape, which is for the processor to refuse
        return size
    return width, height
