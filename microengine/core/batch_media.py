"""Fills the fields of a batch that only images, audio and video need."""

import numpy
from numpy import ndarray

from .scheduler.plan import Plan
from .scheduler.sequence import Sequence


def media_arrays(plan: Plan[Sequence], row_offsets: ndarray, width: int) -> tuple[ndarray, ndarray]:
    """Returns the rows that media fill, and their embeddings.

    Media go by their place in the prompt, never by placeholder ids, which a model can generate.
    """
    rows: list[int] = []
    embeddings = [numpy.empty((0, width), numpy.float32)]
    for index, span in enumerate(plan):
        media = span.sequence.media
        if media is not None and width:
            part = media.within(span.start, span.end)
            rows += [row_offsets[index] + position for position in media.rows[part]]
            embeddings.append(media.embeds[part])
    return numpy.array(rows, numpy.int32), numpy.concatenate(embeddings)


def rope_positions(
    plan: Plan[Sequence], positions: ndarray, query_start_loc: ndarray, num_axes: int
) -> ndarray:
    axes = numpy.empty((num_axes, len(positions)), numpy.float32)
    axes[:] = positions
    for index, span in enumerate(plan):
        media = span.sequence.media
        if media is not None and media.positions is not None:
            own = axes[:, query_start_loc[index] : query_start_loc[index + 1]]
            # The reply counts on from the highest position of the prompt.
            own += media.positions[:, -1].max() + 1 - span.sequence.prompt_length
            given = media.positions[:, span.start : span.end]
            own[:, : given.shape[1]] = given
    return axes
