"""Loads a model's own processor, with no need for torchvision.

transformers' processors are assembled at run time and have no common type, so they are `Any`.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..models.registry import family_of
from ..text.tokenizer import follow_tokenizer_file
from ..weights.files import read_json

_LOCAL_ONLY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_COLOR_CHANNELS = 3


def load_processor(folder: Path, model_type: str) -> Any:
    """Returns the transformers processor that turns text and media into this model's inputs."""
    family = family_of(model_type)
    if family.processor:
        base = getattr(transformers, family.processor)
        processor = _load_qwen_processor(folder, base, hears="audio" in family.media_kinds)
    else:
        processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil", **_LOCAL_ONLY)
    follow_tokenizer_file(processor.tokenizer, folder)
    return processor


def _load_qwen_processor(folder: Path, base: type, hears: bool) -> Any:
    """Builds a Qwen processor, with `_VideoProcessor` for the one that needs torchvision."""
    image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder, **_LOCAL_ONLY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL_ONLY)
    audio = {}
    if hears:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **_LOCAL_ONLY)
        audio["feature_extractor"] = extractor

    chat_template = tokenizer.chat_template
    legacy_template = folder / "chat_template.json"
    if legacy_template.is_file():
        chat_template = read_json(legacy_template).get("chat_template")

    processor_class = type(base.__name__, (_AcceptsAnyPart, base), {})
    return processor_class(
        image_processor=image_processor,
        video_processor=_VideoProcessor(image_processor),
        tokenizer=tokenizer,
        chat_template=chat_template,
        **audio,
    )


class _AcceptsAnyPart:
    """Turns off a processor's check of its parts' classes, which `_VideoProcessor` would fail."""

    def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
        pass


class _VideoProcessor:
    """Makes Qwen's video patches with its image processor, from frames that are already sampled."""

    model_input_names = ("pixel_values_videos", "video_grid_thw")

    def __init__(self, image_processor: Any) -> None:
        self._image_processor = image_processor
        self.merge_size: int = image_processor.merge_size
        self.temporal_patch_size: int = image_processor.temporal_patch_size

    def fetch_videos(self, videos: object, **_: object) -> object:
        return videos

    def __call__(self, videos: Any, **_: object) -> transformers.BatchFeature:
        all_patches = []
        grids = []
        for video in transformers.video_utils.make_batched_videos(videos):
            patches, grid = self._patches_of(video)
            all_patches.append(patches)
            grids.append(grid)
        return transformers.BatchFeature(
            {"pixel_values_videos": torch.cat(all_patches), "video_grid_thw": torch.tensor(grids)}
        )

    def _patches_of(self, video: Any) -> tuple[Tensor, list[int]]:
        """Returns a row for each patch, and how many there are along time, height and width."""
        depth = self.temporal_patch_size
        num_padding = -len(video) % depth
        frames = list(video) + [video[-1]] * num_padding
        duration = len(frames) // depth

        groups = []
        for start in range(0, len(frames), depth):  # all at once would take several times the room
            stills = self._image_processor(
                frames[start : start + depth],
                return_tensors="pt",
                input_data_format="channels_last",
            )
            _, height, width = stills["image_grid_thw"][0].tolist()

            # An image's patch holds `depth` copies of its frame, and a video's `depth` successive
            # frames. So take one copy of each frame, and move the frames to where the copies were.
            shape = (depth, height * width, _COLOR_CHANNELS, depth, -1)
            one_copy = stills["pixel_values"].view(shape)[..., 0, :]
            groups.append(one_copy.permute(1, 2, 0, 3).flatten(1))
        return torch.cat(groups), [duration, height, width]
