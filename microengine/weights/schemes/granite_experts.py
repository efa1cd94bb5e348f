"""Presents Granite's quantised stacks of experts as one matrix for each expert and projection.

llm-compressor stores such a stack as `[experts, outputs, inputs]`, with a scale for each row.
"""

import re

from ...errors import ModelLoadError
from ..safetensors import FLOAT_TYPES, Entry

_STACK = re.compile(r"(?P<parent>.+\.block_sparse_moe)\.(?P<side>input|output)_linear\.weight")
_PROJECTIONS = {"input": ("gate_proj", "up_proj"), "output": ("down_proj",)}
_LEAVES = ("weight", "weight_scale", "weight_zero_point")


def unstack_experts(entries: dict[str, Entry]) -> None:
    """Replaces the entries of each quantised stack with those of its parts."""
    for name, codes in list(entries.items()):
        match = _STACK.fullmatch(name)
        if match is None or codes.type in FLOAT_TYPES or len(codes.shape) != 3:
            continue
        num_experts, num_rows, _ = codes.shape
        projections = _PROJECTIONS[match["side"]]
        height = num_rows // len(projections)
        for leaf in _LEAVES:
            stack = entries.pop(name.removesuffix("weight") + leaf, None)
            if stack is None:
                continue
            if stack.shape[:2] != [num_experts, height * len(projections)]:
                message = (
                    f"{stack.stored_name} in {stack.path} has shape {stack.shape}, "
                    "but a stack of experts must have a scale for each row"
                )
                raise ModelLoadError(message, "model")
            for expert in range(num_experts):
                for index, projection in enumerate(projections):
                    rows = slice(index * height, (index + 1) * height)
                    own = stack._replace(shape=[height, *stack.shape[2:]], part=(expert, rows))
                    entries[f"{match['parent']}.experts.{expert}.{projection}.{leaf}"] = own
