"""Loads a model's own processor, with no need for torchvision."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ..weights.hub import read_json


class _VideoPatches:
    """Qwen's video patches, made by its image processor from frames that are already sampled."""

    model_input_names = ("pixel_values_videos", "video_grid_thw")

    def __init__(self, images: Any) -> None:
        self._images, self.merge_size, self.temporal_patch_size = (
            images,
            images.merge_size,
            images.temporal_patch_size,
        )

    def fetch_videos(self, videos: Any, **_: Any) -> Any:
        return videos

    def __call__(self, videos: Any, **_: Any) -> Any:
        step, patches, grids = self.temporal_patch_size, [], []
        for video in transformers.video_utils.make_batched_videos(videos):
            frames = [*video, *[video[-1]] * (-len(video) % step)]
            stills = self._images(frames, return_tensors="pt", input_data_format="channels_last")
            _, height, width = stills["image_grid_thw"][0].tolist()
            # An image's patch holds `step` copies of its frame; a video's holds `step` successive frames.
            single = stills["pixel_values"].view(
                len(frames) // step, step, height * width, 3, step, -1
            )[..., 0, :]
            patches.append(single.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1))
            grids.append([len(frames) // step, height, width])
        return transformers.BatchFeature(
            {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
        )


def load_processor(folder: Path, model_type: str) -> Any:
    local: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if model_type == "idefics3":
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil", **local)
    base = (
        transformers.Qwen2_5OmniProcessor
        if model_type == "qwen2_5_omni"
        else transformers.Qwen3OmniMoeProcessor
    )
    lenient = type(
        base.__name__, (base,), {"check_argument_for_proper_class": lambda *arguments: None}
    )
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder, **local)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **local)
    legacy = folder / "chat_template.json"
    return lenient(
        image_processor=images,
        video_processor=_VideoPatches(images),
        feature_extractor=transformers.AutoFeatureExtractor.from_pretrained(folder, **local),
        tokenizer=tokenizer,
        chat_template=read_json(legacy).get("chat_template")
        if legacy.is_file()
        else tokenizer.chat_template,
    )
