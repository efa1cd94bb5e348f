"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

NUM_AXES = 3  # of M-RoPE


@dataclass(frozen=True, eq=False)
class Rope:
    """The frequencies at which a head's pairs of channels turn with position."""

    frequencies: Tensor  # float32 [turning channels / 2]
    scale: float
    axes: Tensor | None = None  # for M-RoPE, int32: whether each follows time, height or width
    _copies: dict[torch.device, "Rope"] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Rope":
        """Returns the copy on `device`. There is only one, so layers share their rotation."""
        if device not in self._copies:
            axes = None if self.axes is None else self.axes.to(device)
            self._copies[device] = Rope(self.frequencies.to(device), self.scale, axes)
        return self._copies[device]
