"""Turns a prompt's media into embeddings, once for each request."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor, nn

from ..config import EngineConfig
from ..errors import InvalidInputError, one_line
from ..models.checkpoint import Checkpoint
from ..models.hf.pretrained import quietly
from ..scheduler.sequence import Media
from ..text.chat import Medium
from . import decode
from .fetch import Fetcher, from_base64
from .processor import load_processor

_DEFAULT_LIMITS = {"image": 4, "audio": 2, "video": 1}
_PROCESSOR_KEYS = {"image": "images", "audio": "audio", "video": "videos"}


class _Reached(Exception):
    """Carries the arguments that the decoder was called with."""


class _DecoderStandIn(nn.Module):
    """With this for its decoder, transformers' own forward pass encodes the media, places them and stops."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self._dtype = width, dtype

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return lambda ids: torch.zeros(
            *ids.shape, self._width, dtype=self._dtype, device=ids.device
        )

    def forward(self, **arguments: Any) -> None:
        raise _Reached(arguments)


class MediaEncoder:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, pretrained: Any, device: torch.device
    ) -> None:
        self.limits = {
            kind: (_DEFAULT_LIMITS | (config.limit_mm_per_prompt or {}))[kind]
            for kind in checkpoint.media_kinds
        }
        self._fetcher = Fetcher(config.allowed_media_domains, config.allowed_local_media_path)
        with quietly():
            self._processor = load_processor(checkpoint.folder, checkpoint.config.model_type)
        self.chat_template: str | None = self._processor.chat_template
        decoder, self._model, self._device = pretrained.get_decoder(), pretrained.model, device
        # 16-bit matmuls are slow on most CPUs.
        self._dtype = torch.float32 if device.type == "cpu" else pretrained.dtype
        name = next(name for name, child in self._model.named_children() if child is decoder)
        setattr(self._model, name, _DecoderStandIn(decoder.config.hidden_size, self._dtype))
        self._model.to(device, self._dtype)
        self._placeholders = [
            getattr(self._model.config, f"{kind}_token_id") for kind in checkpoint.media_kinds
        ]
        self._lock = threading.Lock()  # one at a time, which is what the memory profile allows for

    def decode(self, media: Sequence[Medium]) -> dict[str, list[Any]]:
        for kind, count in Counter(medium.kind for medium in media).items():
            if count > (limit := self.limits.get(kind, 0)):
                raise InvalidInputError(
                    f"messages hold {count} of kind {kind}, and the limit is {limit}", "messages"
                )
        decoded: dict[str, list[Any]] = {}
        for kind, source, is_url, field in media:
            content = self._fetcher.fetch(source, field) if is_url else from_base64(source, field)
            try:
                value = (
                    decode.audio(content, self._sampling_rate)
                    if kind == "audio"
                    else getattr(decode, kind)(content)
                )
            except Exception as error:  # the decoders raise many unrelated types
                raise InvalidInputError(
                    f"{field} cannot be used as {kind}: {one_line(error)}", field
                ) from None
            decoded.setdefault(kind, []).append(value)
        return decoded

    def dummies(self, largest: bool) -> dict[str, list[Any]]:
        """As many of each kind as a request may hold."""
        frames, edge = (
            (decode.MAX_VIDEO_SECONDS * decode.FRAMES_PER_SECOND, decode.FRAME_EDGE)
            if largest
            else (2, 64)
        )
        make: dict[str, Callable[[], Any]] = {
            "image": lambda: Image.new("RGB", (4096, 4096) if largest else (64, 64)),
            "audio": lambda: numpy.zeros(
                self._sampling_rate * (decode.MAX_AUDIO_SECONDS if largest else 1), "float32"
            ),
            "video": lambda: numpy.zeros((frames, edge, edge, 3), "uint8"),
        }
        return {kind: [make[kind]()] * limit for kind, limit in self.limits.items() if limit}

    def process(self, text: str, decoded: Mapping[str, list[Any]]) -> dict[str, Any]:
        """The encoders' inputs, and `input_ids` with each placeholder spread over the positions that it needs."""
        given: dict[str, Any] = {_PROCESSOR_KEYS[kind]: values for kind, values in decoded.items()}
        if "video" in decoded:
            given["videos_kwargs"] = {"fps": decode.FRAMES_PER_SECOND}
        try:
            with self._lock:
                return dict(
                    self._processor(
                        text=[text], add_special_tokens=False, return_tensors="pt", **given
                    )
                )
        except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
            raise InvalidInputError(
                f"the model's processor refused the media: {one_line(error)}", "messages"
            ) from error

    @torch.no_grad()
    def encode(self, ids: list[int], inputs: dict[str, Any]) -> Media:
        tokens = torch.tensor([ids])
        given = inputs | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        given.pop("mm_token_type_ids", None)
        try:
            with self._lock:
                self._model(
                    **{name: self._move(name, value) for name, value in given.items()},
                    use_cache=False,
                )
            raise RuntimeError("the model never reached its decoder")
        except _Reached as reached:
            arguments = reached.args[0]
        filled = torch.isin(tokens[0], torch.tensor(self._placeholders))
        parts = [arguments["inputs_embeds"][0].float().cpu()]
        for features in arguments.get("deepstack_visual_embeds") or [None] * self._num_stacked:
            parts.append(torch.zeros_like(parts[0]))
            if features is not None:
                parts[-1][arguments["visual_pos_masks"].cpu().reshape(len(ids), -1)[:, 0]] = (
                    features.float().cpu()
                )
        rows, embeds = filled.nonzero()[:, 0].tolist(), torch.cat(parts, dim=1)[filled].numpy()
        axes = arguments.get("position_ids")
        positions = None if axes is None else axes[-3:, 0].float().cpu().numpy()
        # A digest of what the model will see at each position, so it covers content, size and timing alike.
        seen = (
            embeds if positions is None else numpy.concatenate([embeds, positions.T[rows]], axis=1)
        )
        return Media(
            rows, embeds, [hashlib.blake2b(row, digest_size=32).digest() for row in seen], positions
        )

    @property
    def _sampling_rate(self) -> int:
        return int(self._processor.feature_extractor.sampling_rate)

    @property
    def _num_stacked(self) -> int:
        return len(getattr(self._model.config.vision_config, "deepstack_visual_indexes", ()))

    def _move(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(
            self._device,
            self._dtype if name.startswith(("pixel_values", "input_features")) else None,
        )
