"""Holds the tile that each matrix uses, and admits only tiles that give the base tile's bits."""

import functools
import logging

import torch
from torch import Tensor

from . import launching_on, linear, tile_store, tiles
from .tiles import BUCKETS, Shape, Tile

_log = logging.getLogger(__name__)

_PROBE_TOKENS = 131  # more than any tile holds
_PROBE_CHANNELS = 512  # a multiple of every tile's
_CANCELLING_SCALE = 4096  # makes the rounding errors of a sum large enough for float16 to show


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


class Probe:
    """Compares tiles with the base tile, on seeded inputs for one shape.

    The terms of every second row cancel. All that is left of such a sum is its rounding error, so
    another order of addition shows even in a 16-bit result.
    """

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape = shape
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)

        # More channels would only be more programs of the same compiled kernel.
        channels = min(shape.channels, _PROBE_CHANNELS + shape.channels % _PROBE_CHANNELS)
        half = shape.inputs // 2
        self._weight = self._random(channels, shape.inputs).to(shape.dtype)
        self._weight[:, half : 2 * half] = self._weight[:, :half].clone()

        x = self._random(_PROBE_TOKENS, shape.inputs)
        cancelling = x[1::2]
        cancelling[:, :half] *= _CANCELLING_SCALE
        cancelling[:, half : 2 * half] = -cancelling[:, :half]
        x[::2] *= shape.inputs**-0.5
        self._x = x.to(shape.dtype)

        self._bias = self._random(channels) if shape.has_bias else None
        # A residual makes another compiled kernel. The backend gives none to a gated matrix.
        self._residuals: list[Tensor | None] = [None]
        if not shape.gated:
            self._residuals.append(self._random(_PROBE_TOKENS, channels))
        self._expected = self._results(tiles.base_tile(shape))

    def fault(self, tile: Tile) -> str | None:
        """Returns why the tile cannot be used, or None if it can."""
        try:
            results = self._results(tile)
        except Exception as error:  # the compiler's passes raise many kinds
            reason = str(error).strip().rpartition("\n")[-1]
            return f"it cannot run here ({type(error).__name__}: {reason})"
        if not all(map(same_bits, results, self._expected)):
            return "its results differ from the base tile's"
        return None

    def _random(self, *size: int) -> Tensor:
        return torch.randn(
            size, generator=self._generator, dtype=torch.float32, device=self._device
        )

    def _results(self, tile: Tile) -> list[Tensor]:
        multiply = functools.partial(
            linear.linear,
            self._x,
            self._weight,
            tile,
            bias=self._bias,
            gated=self._shape.gated,
            persistent_programs=1,  # so that it goes from tile to tile, as in a large product
        )
        with launching_on(self._device):
            return [multiply(residual=residual) for residual in self._residuals]


class TileTable:
    """Holds a checked tile for each bucket of each shape that one backend has packed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._chosen: dict[Shape, dict[int, Tile]] = {}
        self._faults: dict[tuple[Shape, Tile], str | None] = {}

    @property
    def shapes(self) -> list[Shape]:
        return list(self._chosen)

    def tile(self, shape: Shape, num_tokens: int) -> Tile:
        return self._chosen[shape][tiles.bucket_of(num_tokens)]

    def add(self, shape: Shape) -> None:
        """Gives a new shape its stored tiles, or else the defaults. It waits for the device."""
        if shape in self._chosen:
            return
        self._chosen[shape] = dict.fromkeys(BUCKETS, tiles.base_tile(shape))
        try:
            wanted = {bucket: tiles.default_tile(shape, bucket) for bucket in BUCKETS}
            wanted |= tile_store.load(self.device, shape)
            faults = self._check(shape, list(wanted.values()))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # not even the base tile runs, which the start-up check will report
            return
        for tile, fault in faults.items():
            _log.warning("the matmul of %s takes its base tile, not %s: %s", shape, tile, fault)
        self._chosen[shape] |= {key: tile for key, tile in wanted.items() if tile not in faults}

    def admits(self, shape: Shape, tile: Tile) -> bool:
        """Returns whether the tile runs, and gives the base tile's bits."""
        return not self._check(shape, [tile])

    def choose(self, shape: Shape, bucket: int, tile: Tile) -> None:
        """Uses an admitted tile from now on. Graphs that were recorded keep their tiles."""
        if not self.admits(shape, tile):
            raise ValueError(f"the matmul of {shape} cannot use the tile {tile}")
        self._chosen[shape][bucket] = tile

    def _check(self, shape: Shape, wanted: list[Tile]) -> dict[Tile, str]:
        """Returns the faults of those tiles that have one. Each is probed only the first time."""
        self._faults[shape, tiles.base_tile(shape)] = None
        probe = None
        faults = {}
        for tile in wanted:
            if (shape, tile) not in self._faults:
                probe = probe or Probe(shape, self.device)
                self._faults[shape, tile] = probe.fault(tile)
            if fault := self._faults[shape, tile]:
                faults[tile] = fault
        return faults
