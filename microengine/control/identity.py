"""Says what decides an engine's bits, apart from the request: its weights and its arithmetic."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Mapping
from importlib import metadata

import torch
from torch import Tensor

from ..weights.digests import digest_files
from .given import Given
from .worker import Worker

_UNIMPORTANT_CONFIG_KEYS = ("_name_or_path", "transformers_version")
_KEPT_VERSIONS = 64  # of the weights, for replies that are still being sent


class Identity:
    """Digests of large files take time, so it knows the weights only once `track` is called."""

    def __init__(self, worker: Worker) -> None:
        self.setting: dict[str, str] = {}  # digests of all but the weights, by name
        self._files = worker.checkpoint.weight_files
        self._config = worker.checkpoint.text_config
        model = worker.runner.model
        self._of_model = {
            "dtype": model.precision,
            "kernels": [model.backend.arithmetic, model.path],
            "tensor_parallel_size": model.collectives.shard.size,
        }
        self._has_head = len(worker.weights.models) > 1
        # Each digest of the weights, after the prefix cache's first epoch with them. Latest first.
        self._weights: deque[tuple[int, str]] = deque(maxlen=_KEPT_VERSIONS)

    def track(self) -> None:
        """Call this before the weights are first updated. It is safe to repeat."""
        if self.setting:
            return
        config = self._config.to_dict()
        for key in _UNIMPORTANT_CONFIG_KEYS:
            config.pop(key, None)
        given = {"version": metadata.version("microengine"), "config": config, **self._of_model}
        self.setting = {name: digest_of(value) for name, value in given.items()}
        if not self._weights:
            self._weights.append((0, digest_files(self._files)))

    def weights(self, epoch: int | None = None) -> str:
        """Returns a digest of the weights in an epoch of the prefix cache, or of the latest."""
        versions = tuple(self._weights)
        found = (digest for first, digest in versions if epoch is None or first <= epoch)
        return next(found, versions[-1][1])

    def fingerprint(self, epoch: int | None = None) -> str:
        return digest_of([self.setting, self.weights(epoch)])

    def digest_update(self, given: Given, tensors: Mapping[str, Tensor]) -> tuple[str, bool]:
        """Returns a digest of new weights, and whether they leave nothing of the old ones."""
        if not self.setting:
            return os.urandom(16).hex(), True
        if given.files:  # a checkpoint need not have the MTP head
            return digest_files(given.files), given.folder is not None and not self._has_head
        digest = hashlib.sha256()
        for name, tensor in tensors.items():
            digest.update(repr((name, tensor.dtype)).encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest(), False

    def record_update(self, epoch: int, digest: str, is_whole: bool) -> None:
        self._weights.appendleft(
            (epoch, digest if is_whole else digest_of([self.weights(), digest]))
        )


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()
