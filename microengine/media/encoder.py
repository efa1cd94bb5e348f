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

from ..chat.messages import Medium
from ..config import EngineConfig
from ..core.scheduler.sequence import Media
from ..errors import InvalidInputError, ModelLoadError, one_line
from ..models.checkpoint import Checkpoint
from ..models.hf.pretrained import load_encoders, quietly
from . import decode
from .fetch import Fetcher, from_base64
from .pieces import TILES_AS_BYTES, FrameByFrame, encode_tiles
from .processor import load_processor
from .sizes import shrinking_of
from .stopping import Check, checking_layers, holding, never_stop, shielded

# An image, the samples of a sound, or the frames of a video.
Decoded = Image.Image | numpy.ndarray

_DEFAULT_LIMITS = {"image": 4, "audio": 2, "video": 1}
_PROCESSOR_KEYWORDS = {"image": "images", "audio": "audio", "video": "videos"}
_FEATURE_PREFIXES = ("pixel_values", "input_features")  # of the inputs that take the model's type
_NUM_POSITION_AXES = 3  # M-RoPE's time, height and width
_DIGEST_BYTES = 32

_SMALL_DUMMY_EDGE = 64
_LARGE_DUMMY_EDGE = 4096


class _DecoderReached(Exception):
    """Stops transformers' forward pass, and carries the arguments of its call of the decoder."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.arguments = arguments


class _DecoderStandIn(nn.Module):
    """Takes the decoder's place in a transformers model.

    The model's own forward pass then encodes the media, places them among the tokens, and stops.
    """

    def __init__(self, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._hidden_size = hidden_size
        self._dtype = dtype

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return self._embed_as_zeros

    def forward(self, **arguments: Any) -> None:
        raise _DecoderReached(arguments)

    def _embed_as_zeros(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self._hidden_size, dtype=self._dtype, device=ids.device)


class MediaEncoder:
    """Takes a request's media through three steps: `decode`, `process` and `encode`.

    Each calls its `check` often, and stops with whatever that raises.
    """

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
    ) -> None:
        limits = _DEFAULT_LIMITS | (config.limit_mm_per_prompt or {})
        self.limits = {kind: limits[kind] for kind in checkpoint.media_kinds}
        self._fetcher = Fetcher(config.allowed_media_domains, config.allowed_local_media_path)

        try:
            with quietly():
                self._processor = load_processor(checkpoint.folder, checkpoint.config.model_type)
        except Exception as error:  # transformers raises many unrelated types
            message = f"cannot load the processor in {checkpoint.folder}: {one_line(error)}"
            raise ModelLoadError(message, "model") from error
        self.chat_template: str | None = self._processor.chat_template
        self._tiles_images = checkpoint.family.tiles_images
        self._shrinking = shrinking_of(self._processor.image_processor, self._tiles_images)

        self._device = device
        # 16-bit matmuls are slow on most CPUs.
        self._dtype = torch.float32 if device.type == "cpu" else dtype
        pretrained = load_encoders(checkpoint, dtype)
        self._model = _without_decoder(pretrained, self._dtype).to(device, self._dtype)
        if not self._tiles_images:
            self._model.visual = FrameByFrame(self._model.visual)
        self._placeholder_ids = [
            getattr(self._model.config, f"{kind}_token_id") for kind in checkpoint.media_kinds
        ]

        # One request at a time, which is what the memory profile allows for.
        self._lock = threading.Lock()
        # A small file can hold a large image, so files are also decoded one at a time.
        self._decoding_lock = threading.Lock()

    def decode(
        self, media: Sequence[Medium], check: Check = never_stop
    ) -> dict[str, list[Decoded]]:
        """Fetches and decodes the media, and returns those of each kind in order."""
        for kind, count in Counter(medium.kind for medium in media).items():
            limit = self.limits.get(kind, 0)
            if count > limit:
                message = f"messages hold {count} of kind {kind}, and the limit is {limit}"
                raise InvalidInputError(message, "messages")

        decoded: dict[str, list[Decoded]] = {}
        with shielded(check) as check:
            for medium in media:
                check()
                decoded.setdefault(medium.kind, []).append(self._decode_one(medium, check))
        return decoded

    def dummies(self, largest: bool) -> dict[str, list[Decoded]]:
        """Returns blank media, small or of the largest size, as many as a request may hold."""
        return {
            kind: [self._dummy(kind, largest)] * limit
            for kind, limit in self.limits.items()
            if limit
        }

    def process(
        self, text: str, decoded: Mapping[str, list[Decoded]], check: Check = never_stop
    ) -> dict[str, Any]:
        """Runs the model's processor, and returns the encoders' inputs and `input_ids`.

        In `input_ids`, each placeholder is spread over the positions that its medium needs.
        """
        arguments: dict[str, object] = {
            _PROCESSOR_KEYWORDS[kind]: values for kind, values in decoded.items()
        }
        if "video" in decoded:
            arguments["videos_kwargs"] = {"fps": decode.FRAMES_PER_SECOND}
        if self._tiles_images:
            arguments["images_kwargs"] = dict(TILES_AS_BYTES)

        with holding(self._lock, check):
            try:
                inputs = self._processor(
                    text=[text], add_special_tokens=False, return_tensors="pt", **arguments
                )
            except (ValueError, IndexError, StopIteration, ZeroDivisionError) as error:
                message = f"the model's processor refused the media: {one_line(error)}"
                raise InvalidInputError(message, "messages") from error
        return dict(inputs)

    @torch.no_grad()
    def encode(self, ids: list[int], inputs: dict[str, Any], check: Check = never_stop) -> Media:
        """Runs the encoders on what `process` returned, for the prompt whose tokens are `ids`."""
        tokens = torch.tensor(ids)
        with holding(self._lock, check), checking_layers(self._model, check):
            decoder_inputs = self._run_until_decoder(tokens, inputs)

        is_media = torch.isin(tokens, torch.tensor(self._placeholder_ids))
        rows = is_media.nonzero()[:, 0].tolist()
        embeds = self._embeddings(decoder_inputs)[is_media].numpy()

        # A digest covers all that the model sees at a position: content, size and timing alike.
        seen = embeds
        positions = None
        position_ids = decoder_inputs.get("position_ids")
        if position_ids is not None:
            positions = position_ids[-_NUM_POSITION_AXES:, 0].float().cpu().numpy()
            seen = numpy.concatenate([embeds, positions.T[rows]], axis=1)
        digests = [hashlib.blake2b(row, digest_size=_DIGEST_BYTES).digest() for row in seen]

        return Media(rows=rows, embeds=embeds, digests=digests, positions=positions)

    @property
    def _sampling_rate(self) -> int:
        return int(self._processor.feature_extractor.sampling_rate)

    def _decode_one(self, medium: Medium, check: Check) -> Decoded:
        if medium.is_url:
            content = self._fetcher.fetch(medium.source, medium.field, check)
        else:
            content = from_base64(medium.source, medium.field)

        try:
            with holding(self._decoding_lock, check):
                if medium.kind == "image":
                    return decode.image(content, self._shrinking, check)
                if medium.kind == "audio":
                    return decode.audio(content, self._sampling_rate, check)
                return decode.video(content, check)
        except Exception as error:  # the decoders raise many unrelated types
            message = f"{medium.field} cannot be used as {medium.kind}: {one_line(error)}"
            raise InvalidInputError(message, medium.field) from None

    def _dummy(self, kind: str, largest: bool) -> Decoded:
        if largest:
            image_edge = _LARGE_DUMMY_EDGE
            audio_seconds = decode.MAX_AUDIO_SECONDS
            num_frames = decode.MAX_VIDEO_SECONDS * decode.FRAMES_PER_SECOND
            frame_edge = decode.FRAME_EDGE
        else:
            image_edge = _SMALL_DUMMY_EDGE
            audio_seconds = 1
            num_frames = 2
            frame_edge = _SMALL_DUMMY_EDGE

        if kind == "image":
            return Image.new("RGB", (image_edge, image_edge))
        if kind == "audio":
            return numpy.zeros(self._sampling_rate * audio_seconds, numpy.float32)
        return numpy.zeros((num_frames, frame_edge, frame_edge, 3), numpy.uint8)

    def _run_until_decoder(self, tokens: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        """Runs the model's forward pass, and returns the arguments that it gives its decoder."""
        input_ids = tokens[None]
        inputs = inputs | {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if "mm_token_type_ids" in inputs:  # 1 marks an image's tokens
            inputs["mm_token_type_ids"] = (input_ids == self._model.config.image_token_id).int()
        if self._tiles_images:
            tiles = inputs.pop("pixel_values")[0]
            encoded = encode_tiles(self._model, self._processor.image_processor, tiles)
            inputs["mm_encoder_outputs"] = {"image": encoded}

        on_device = {name: self._to_device(name, value) for name, value in inputs.items()}
        try:
            self._model(**on_device, use_cache=False)
        except _DecoderReached as reached:
            return reached.arguments
        raise RuntimeError("the model never reached its decoder")

    def _to_device(self, name: str, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if name.startswith(_FEATURE_PREFIXES):
            return value.to(self._device, self._dtype)
        return value.to(self._device)

    def _embeddings(self, decoder_inputs: dict[str, Any]) -> Tensor:
        """Returns each token's input embedding, followed in its row by its DeepStack features.

        A DeepStack model adds such features after each of its first layers. They are zero for a
        token that is not part of an image or a video.
        """
        embeds = decoder_inputs["inputs_embeds"][0].float().cpu()
        deepstack = decoder_inputs.get("deepstack_visual_embeds")
        if not deepstack:
            layers = getattr(self._model.config.vision_config, "deepstack_visual_indexes", ())
            return torch.cat([embeds] + [torch.zeros_like(embeds)] * len(layers), dim=1)

        is_visual = decoder_inputs["visual_pos_masks"].cpu().reshape(len(embeds), -1)[:, 0]
        columns = [embeds]
        for features in deepstack:
            placed = torch.zeros_like(embeds)
            placed[is_visual] = features.float().cpu()
            columns.append(placed)
        return torch.cat(columns, dim=1)


def _without_decoder(pretrained: Any, dtype: torch.dtype) -> Any:
    """Returns the base model of `pretrained`, after swapping its decoder for a stand-in."""
    model = pretrained.model
    decoder = pretrained.get_decoder()
    name = next(name for name, child in model.named_children() if child is decoder)
    model.register_module(name, _DecoderStandIn(decoder.config.hidden_size, dtype))
    return model
