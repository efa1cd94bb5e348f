"""Decodes images, audio and video. Sizes are checked in the header, and again as frames come, since headers can lie."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av
import numpy
from PIL import Image, ImageOps

MAX_PIXELS = 64_000_000
MAX_AUDIO_SECONDS = 120
MAX_VIDEO_SECONDS = 32
MAX_VIDEO_PIXELS = 4096 * 2304
FRAMES_PER_SECOND = 2
FRAME_EDGE = 640  # pixels on a kept frame's longer side

# Playlist formats could name other files and hosts.
_CONTAINERS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,mp4,matroska,webm",
    "protocol_whitelist": "none",
}


def _limit(value: float, most: int, unit: str) -> None:
    if value > most:
        raise ValueError(f"it has {value:,.0f} {unit}, and the limit is {most:,}")


def image(content: bytes) -> Image.Image:
    with Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "WEBP", "GIF", "BMP"]) as opened:
        _limit(opened.width * opened.height, MAX_PIXELS, "pixels")
        upright = ImageOps.exif_transpose(opened)
    if upright.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        upright = Image.fromarray((numpy.asarray(upright) >> 8).astype(numpy.uint8))
    if upright.has_transparency_data:
        upright = Image.alpha_composite(
            Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")
        )
    return upright.convert("RGB")


@contextlib.contextmanager
def _stream(content: bytes, kind: str, most_seconds: int) -> Iterator[Any]:
    with av.open(io.BytesIO(content), "r", options=_CONTAINERS) as container:
        if not (streams := getattr(container.streams, kind)):
            raise ValueError(f"it has no {kind} stream")
        _limit((container.duration or 0) / av.time_base - 0.5, most_seconds, "seconds")
        yield streams[0]


def audio(content: bytes, rate: int) -> numpy.ndarray:
    """Mono float32 samples."""
    parts, count = [], 0
    with _stream(content, "audio", MAX_AUDIO_SECONDS) as stream:
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in _then_none(stream.container.decode(stream)):
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray().mean(axis=0))
                _limit(
                    (count := count + resampled.samples) / rate - 0.5, MAX_AUDIO_SECONDS, "seconds"
                )
    if count < rate / 10:
        raise ValueError("it is shorter than a tenth of a second")
    samples: numpy.ndarray = numpy.nan_to_num(numpy.concatenate(parts), posinf=1, neginf=-1)
    return samples


def _then_none(frames: Iterator[Any]) -> Iterator[Any]:
    yield from frames
    yield None  # flushes the resampler


def video(content: bytes) -> numpy.ndarray:
    """`[frames, height, width, 3]`, upright."""
    frames: list[numpy.ndarray] = []
    with _stream(content, "video", MAX_VIDEO_SECONDS) as stream:
        _limit(stream.width * stream.height, MAX_VIDEO_PIXELS, "pixels in a frame")
        scale, first = min(1, FRAME_EDGE / max(stream.width, stream.height, 1)), None
        width, height = max(1, round(stream.width * scale)), max(1, round(stream.height * scale))
        for count, frame in enumerate(stream.container.decode(stream)):
            first = frame.time if first is None else first
            _limit(frame.time - first - 0.5, MAX_VIDEO_SECONDS, "seconds")
            _limit(count, 240 * MAX_VIDEO_SECONDS, "frames")
            while (frame.time - first) * FRAMES_PER_SECOND >= len(frames) - 1e-6:
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
                frames.append(numpy.rot90(pixels, round(frame.rotation / 90)))
    if not frames:
        raise ValueError("it has no frames")
    return numpy.stack(frames)
