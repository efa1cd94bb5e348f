"""Rotary position embeddings (RoPE)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    """The frequencies at which a head's pairs of channels turn with position."""

    frequencies: Tensor  # float32 [head_dim / 2]
    scale: float
    _copies: dict[torch.device, "Rope"] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Rope":
        """Returns the copy on `device`. There is only one, so layers share their rotation."""
        if device not in self._copies:
            self._copies[device] = Rope(self.frequencies.to(device), self.scale)
        return self._copies[device]
