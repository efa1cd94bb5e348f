"""Finds the fastest tiles for a backend's matrices, among those that cannot change the bits."""

import functools
import statistics
from time import monotonic
from typing import NamedTuple

import torch
import triton

from ..interface import Backend
from . import Work, graph_recorder, l2_cache_bytes, launching_on, linear, tile_store, tiles
from .backend import TritonBackend
from .tile_table import TileTable
from .tiles import BUCKETS, Shape, Tile

_REPLAYS = 5
_CACHE_TURNOVERS = 3  # how many times the copies of a matrix fill the L2 cache
_MOST_COPIES = 256
_LEAST_GAIN = 0.02  # a smaller one may be noise


class Tuning(NamedTuple):
    """What the tuner found for one bucket of one shape."""

    shape: Shape
    tokens: int  # the bucket
    tile: Tile
    seconds: float  # of one matmul
    seconds_before: float  # with the tile that was in use
    finished: bool  # whether there was time to try every candidate


def tunable_shapes(backend: Backend) -> list[Shape]:
    """Returns the shapes that `backend` has packed for the exact matmul."""
    if not isinstance(backend, TritonBackend):
        return []
    return backend.tiles.shapes


def tune(backend: Backend, seconds: float) -> list[Tuning]:
    """Tunes the shapes that `backend` has packed, and stores each choice as it is made.

    The backend uses the new tiles at once, except in graphs that are already recorded. Buckets of
    few tokens go first, and those that an earlier run finished go last. No new tile is tried after
    `seconds`.
    """
    if not isinstance(backend, TritonBackend) or not backend.has_own_matmul:
        raise ValueError("only the exact matmul on a CUDA card has tiles to tune")
    deadline = monotonic() + seconds
    table = backend.tiles
    stored = {shape: tile_store.load(table.device, shape) for shape in table.shapes}
    jobs = [(shape, bucket) for bucket in BUCKETS for shape in table.shapes]
    jobs.sort(key=lambda job: job[1] in stored[job[0]])

    tunings = []
    for shape, bucket in jobs:
        if monotonic() >= deadline:
            break
        with launching_on(table.device):
            tuning = _tune_bucket(table, shape, bucket, deadline)
        tunings.append(tuning)
        table.choose(shape, bucket, tuning.tile)
        if tuning.finished:
            stored[shape][bucket] = tuning.tile
            tile_store.save(table.device, shape, stored[shape])
    return tunings


def _tune_bucket(table: TileTable, shape: Shape, bucket: int, deadline: float) -> Tuning:
    trial = _Trial(shape, bucket, table.device)
    current = table.tile(shape, bucket)
    before = trial.seconds(current)
    best = Tuning(shape, bucket, current, seconds=before, seconds_before=before, finished=True)

    for tile in tiles.candidates(shape, bucket):
        if tile == current:
            continue
        if monotonic() >= deadline:
            return best._replace(finished=False)
        if not table.admits(shape, tile):
            continue
        seconds = trial.seconds(tile)
        if seconds < min(best.seconds, before * (1 - _LEAST_GAIN)):
            best = best._replace(tile=tile, seconds=seconds)
    return best


class _Trial:
    """Times one matmul. As in a step, its weights are not in the L2 cache when it starts."""

    def __init__(self, shape: Shape, num_tokens: int, device: torch.device) -> None:
        self._gated = shape.gated
        self._device = device
        generator = torch.Generator(device).manual_seed(0)
        # Zeros would sample less power, and so run at a higher clock rate than real weights.
        random = functools.partial(torch.randn, generator=generator, device=device)

        weight_bytes = shape.channels * shape.inputs * shape.dtype.itemsize
        copies = triton.cdiv(_CACHE_TURNOVERS * l2_cache_bytes(device), weight_bytes)
        self._weights = [
            random(shape.channels, shape.inputs, dtype=shape.dtype)
            for _ in range(min(copies, _MOST_COPIES))
        ]
        self._x = random(num_tokens, shape.inputs, dtype=shape.dtype)
        self._bias = random(shape.channels, dtype=torch.float32) if shape.has_bias else None

    def seconds(self, tile: Tile) -> float:
        work = functools.partial(self._multiply_all, tile)
        return device_seconds(work, self._device) / len(self._weights)

    def _multiply_all(self, tile: Tile) -> None:
        for weight in self._weights:
            linear.linear(self._x, weight, tile, bias=self._bias, gated=self._gated)


def device_seconds(work: Work, device: torch.device) -> float:
    """Returns the median time that the current GPU takes for `work`, replayed from a graph."""
    record = graph_recorder(device)
    if record is None:
        raise ValueError(f"tiles cannot be timed on {device}")
    replay = record(work)

    # The first replay warms up, and keeps the GPU busy while the others are launched.
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for end in ends:
        replay()
        end.record()
    ends[-1].synchronize()
    milliseconds = map(torch.cuda.Event.elapsed_time, ends, ends[1:])
    return float(statistics.median(milliseconds)) / 1000
