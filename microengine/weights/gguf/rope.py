"""Reads a GGUF file's RoPE settings as transformers' `rope_parameters`."""

import torch

from ..files import Json
from .header import Tensors
from .metadata import MOST_POSITIONS, Metadata
from .source import read_rows


def read_rope(file: Metadata, head_dim: int) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": file.real(".rope.freq_base", 10_000.0)}
    turning = file.integer(".rope.dimension_count", head_dim, default=head_dim)
    if turning < head_dim:
        rope["partial_rotary_factor"] = turning / head_dim

    kind = file.text(".rope.scaling.type", "linear")
    factor = file.real(".rope.scaling.factor", file.real(".rope.scale_linear", 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise file.fault(".rope.scaling.type", f"is {kind[:80]!r} (supported: linear, yarn)")
    if kind == "none" or factor in (0, 1):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    return rope | _yarn(file, factor) if kind == "yarn" else rope


def original_context(file: Metadata) -> int:
    """Returns the context that the model had before its RoPE was scaled."""
    context = file.integer(".context_length", MOST_POSITIONS)
    return file.integer(".rope.scaling.original_context_length", MOST_POSITIONS, default=context)


def read_factors(file: Metadata, tensors: Tensors, name: str, count: int) -> list[float]:
    """Returns a tensor that holds a divisor for each frequency."""
    tensor = tensors.get(name)
    factors = read_rows(tensor, 0, 1) if tensor and tensor.shape == (count,) else None
    if not isinstance(factors, torch.Tensor):
        raise file.fault(name, f"must be {count} floats")
    return factors[0].tolist()


def _yarn(file: Metadata, factor: float) -> Json:
    """llama.cpp does not read `yarn_attn_factor`, and reads the betas for one architecture only."""
    original = original_context(file)
    if original * factor > MOST_POSITIONS:
        raise file.fault(".rope.scaling.factor", f"is {factor}, which is too large")
    yarn: Json = {
        "original_max_position_embeddings": original,
        # Older files of gpt-oss do not say that it is the exception.
        "truncate": file.flag(".rope.scaling.yarn_truncate", file.architecture != "gpt-oss"),
    }
    if file.architecture == "mistral3":
        yarn["beta_fast"] = file.real(".rope.scaling.yarn_beta_fast", 32.0)
        yarn["beta_slow"] = file.real(".rope.scaling.yarn_beta_slow", 1.0)
    return yarn
