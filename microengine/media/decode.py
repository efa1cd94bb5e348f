"""Decodes images, audio and video, and raises ValueError for any that is too large.

Sizes are checked in the header, and again as frames come, since headers can lie.
"""

import io
import itertools

import av
import numpy
from av.container import InputContainer
from PIL import Image

from .stopping import Check, never_stop
from .strips import Shrinking, upright_rgb

MAX_PIXELS = 64_000_000
MAX_EDGE = 1_000_000  # resizing takes tens of bytes for each pixel of a side
MAX_AUDIO_SECONDS = 120
MAX_VIDEO_SECONDS = 32
MAX_VIDEO_PIXELS = 4096 * 2304
FRAMES_PER_SECOND = 2  # that are kept of a video
FRAME_EDGE = 640  # the most pixels on a kept frame's longer side

_MAX_SOURCE_FRAME_RATE = 240
_GRACE_SECONDS = 0.5  # by which a clip may run over its limit
_TIME_TOLERANCE = 1e-6  # for rounding in a frame's timestamp
_IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]

# Playlist formats could name other files and hosts.
_CONTAINER_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,mp4,matroska,webm",
    "protocol_whitelist": "none",
}


def image(
    content: bytes, shrinking: Shrinking | None = None, check: Check = never_stop
) -> Image.Image:
    """Returns the image upright and in RGB, with white behind whatever is transparent."""
    with Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS) as opened:
        _check_limit(opened.width * opened.height, MAX_PIXELS, "pixels")
        _check_limit(max(opened.size), MAX_EDGE, "pixels on a side")
        return upright_rgb(opened, shrinking, check)


def audio(content: bytes, rate: int, check: Check = never_stop) -> numpy.ndarray:
    """Returns the sound as mono float32, at `rate` samples a second."""
    chunks = []
    num_samples = 0
    with _open_container(content) as container:
        if not container.streams.audio:
            raise ValueError("it has no audio stream")
        _check_duration(_declared_seconds(container), MAX_AUDIO_SECONDS)

        resampler = av.AudioResampler("fltp", rate=rate)
        frames = container.decode(container.streams.audio[0])
        for frame in itertools.chain(frames, [None]):  # None flushes the resampler
            check()
            for resampled in resampler.resample(frame):
                chunks.append(resampled.to_ndarray().mean(axis=0))
                num_samples += resampled.samples
                _check_duration(num_samples / rate, MAX_AUDIO_SECONDS)

    if num_samples < rate / 10:
        raise ValueError("it is shorter than a tenth of a second")
    samples: numpy.ndarray = numpy.nan_to_num(numpy.concatenate(chunks), posinf=1, neginf=-1)
    return samples


def video(content: bytes, check: Check = never_stop) -> numpy.ndarray:
    """Returns upright RGB frames `[frames, height, width, 3]`, at FRAMES_PER_SECOND."""
    kept: list[numpy.ndarray] = []
    with _open_container(content) as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        _check_duration(_declared_seconds(container), MAX_VIDEO_SECONDS)
        stream = container.streams.video[0]
        _check_limit(stream.width * stream.height, MAX_VIDEO_PIXELS, "pixels in a frame")

        scale = min(1, FRAME_EDGE / max(stream.width, stream.height, 1))
        width = max(1, round(stream.width * scale))
        height = max(1, round(stream.height * scale))

        for index, frame in enumerate(container.decode(stream)):
            check()
            if index == 0:
                start_time = frame.time
            elapsed = frame.time - start_time
            _check_duration(elapsed, MAX_VIDEO_SECONDS)
            _check_limit(index, _MAX_SOURCE_FRAME_RATE * MAX_VIDEO_SECONDS, "frames")

            # A frame is kept several times if the video has fewer than are wanted.
            while elapsed * FRAMES_PER_SECOND >= len(kept) - _TIME_TOLERANCE:
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
                quarter_turns = round(frame.rotation / 90)
                kept.append(numpy.rot90(pixels, quarter_turns))

    if not kept:
        raise ValueError("it has no frames")
    return numpy.stack(kept)


def _open_container(content: bytes) -> InputContainer:
    return av.open(io.BytesIO(content), "r", options=_CONTAINER_OPTIONS)


def _declared_seconds(container: InputContainer) -> float:
    return (container.duration or 0) / av.time_base


def _check_duration(seconds: float, limit: int) -> None:
    _check_limit(seconds - _GRACE_SECONDS, limit, "seconds")


def _check_limit(value: float, limit: int, unit: str) -> None:
    if value > limit:
        raise ValueError(f"it has {value:,.0f} {unit}, and the limit is {limit:,}")
