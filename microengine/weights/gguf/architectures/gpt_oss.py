"""gpt-oss."""

from ...files import Json
from ..header import Tensors
from ..metadata import MOST_WIDTH, Metadata
from .common import read_experts, read_windows, require_one_rope


def gpt_oss(file: Metadata, tensors: Tensors, config: Json) -> Json:
    require_one_rope(file, config)
    return {
        "model_type": "gpt_oss",
        "intermediate_size": file.integer(".expert_feed_forward_length", MOST_WIDTH),
        **read_experts(file, "num_local_experts"),
        **read_windows(file, config, period=2),
    }
