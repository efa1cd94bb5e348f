"""Runs a vision encoder on one tile, image or frame at a time.

Its memory is then that of one piece, and a piece's embeddings do not depend on what is beside it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

# These make the processor leave its tiles as bytes, which take a quarter of the room of floats.
# The tiles are all of one size, so they need no padding.
TILES_AS_BYTES = {"do_rescale": False, "do_normalize": False, "do_pad": False}


def encode_tiles(model: Any, image_processor: Any, tiles: Tensor) -> BaseModelOutputWithPooling:
    """Returns the embeddings of Idefics3's tiles, which are `[tiles, 3, height, width]` bytes."""
    embeddings: Any = []
    for tile in tiles:
        pixels = tile.numpy()
        if image_processor.do_rescale:
            pixels = image_processor.rescale(pixels, image_processor.rescale_factor)
        if image_processor.do_normalize:
            mean = image_processor.image_mean
            pixels = image_processor.normalize(pixels, mean, image_processor.image_std)
        batch = torch.from_numpy(pixels)[None, None].contiguous().to(model.device)
        embeddings += model.get_image_features(batch, return_dict=True).pooler_output
    return BaseModelOutputWithPooling(pooler_output=embeddings)


class FrameByFrame(nn.Module):
    """Takes the place of Qwen's vision encoder, whose attention never leaves a frame."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.dtype = encoder.dtype
        self.spatial_merge_size = encoder.spatial_merge_size

    def forward(self, patches: Tensor, grid_thw: Tensor, **options: Any) -> Any:
        """`grid_thw` counts each medium's patches along time, height and width."""
        grids = []
        for duration, height, width in grid_thw.tolist():
            grids += [[1, height, width]] * duration
        frames = patches.split([height * width for _, height, width in grids])

        embeddings = []
        deepstacks = []
        for frame, grid in zip(frames, grids, strict=True):
            output = self.encoder(frame, grid_thw=grid_thw.new_tensor([grid]), **options)
            embeddings.append(output.pooler_output)
            deepstacks.append(output.get("deepstack_features", []))

        whole = type(output)(pooler_output=torch.cat(embeddings))
        if "deepstack_features" in output:
            layers = zip(*deepstacks, strict=True)
            whole.deepstack_features = [torch.cat(features) for features in layers]
        return whole
