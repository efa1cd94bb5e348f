"""Reads which scheme a checkpoint declares, and refuses one that we would run wrongly.

Which matrices are quantised, and how, is then told from the names and shapes of their tensors.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ModelLoadError
from ..files import Json, read_json

_NAMES = {
    "awq": "AWQ",
    "gptq": "GPTQ",
    "auto-round": "AutoRound",
    "compressed-tensors": "compressed-tensors",
    "fp8": "FP8",
    "mxfp4": "MXFP4",
    "modelopt": "ModelOpt",
}
_UNSET: tuple[object, ...] = (None, False, {}, [])
_AUTO_ROUND_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto_round:exllamav2")
_AUTO_ROUND_AWQ = ("auto_round:auto_awq", "auto_round:awq")
# The values that a setting may have, at any depth of a method's config.
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "awq": {"bits": (4,), "w_bit": (4,), "version": ("gemm",), "format": ("gemm",)},
    "gptq": {
        "bits": (4, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "is_marlin_format": _UNSET,
    },
    "auto-round": {
        "bits": (4, 8, 16),  # a layer of 16 is dense
        "data_type": ("int", "int_sym", "int_asym", "fp", "float"),
        "packing_format": (
            *_AUTO_ROUND_GPTQ,
            *_AUTO_ROUND_AWQ,
            "auto_round",
            "auto_round:gptqmodel",
        ),
        "rotation_config": _UNSET,
        "hadamard_config": _UNSET,
    },
    "compressed-tensors": {
        "format": (
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "nvfp4-pack-quantized",
            "mxfp4-pack-quantized",
            "mxfp8-quantized",
            "mixed-precision",
            "dense",
        ),
        "num_bits": (4, 8),
        "type": ("int", "float"),
        "actorder": (*_UNSET, "weight", "static"),
        "transform_config": _UNSET,
        "sparsity_config": _UNSET,
    },
    "modelopt": {
        "quant_algo": (
            "fp8",
            "fp8_per_channel_per_token",
            "nvfp4",
            "w4a16_nvfp4",
            "mixed_precision",
        )
    },
}
_SIZE_KEYS = ("group_size", "q_group_size", "weight_block_size", "block_structure")
_NOT_OF_WEIGHTS = ("input_activations", "output_activations", "kv_cache_scheme")


class Scheme(NamedTuple):
    method: str
    group_sizes: frozenset[int]  # all that the config names
    symmetric: bool  # whether GPTQ's zero points are all in the middle, whatever is stored
    zeros_less_one: bool  # whether they are stored as GPTQ's first version did
    packs_as_awq: bool

    @property
    def name(self) -> str:
        return _NAMES[self.method]


def read_scheme(model: str, folder: Path, config: Json) -> Scheme | None:
    """Returns the checkpoint's scheme, or None if it is not quantised."""
    declared = _declared(folder, config)
    if not declared:
        return None
    method = _method(declared)
    if method not in _NAMES:
        supported = ", ".join(_NAMES.values())
        message = (
            f"{model} is quantised by {method}, which is not supported (these are: {supported})"
        )
        raise ModelLoadError(message, "model")

    sparsity = declared.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format") == "dense":  # its zeros are stored
        declared = declared | {"sparsity_config": None}
    settings = list(_settings(declared))
    if method == "gptq" and _scatters_groups(declared):
        raise _unsupported(model, method, "desc_act", True)
    for key, value in settings:
        allowed = _SUPPORTED.get(method, {}).get(key)
        plain = value.lower() if isinstance(value, str) else value
        if allowed and value is not None and plain not in allowed:
            raise _unsupported(model, method, key, value)

    sizes = [size for key, value in settings if key in _SIZE_KEYS for size in _as_list(value)]
    symmetries = [value for key, value in settings if key == "sym"]
    less_one = "gptq_v2" not in (declared.get("checkpoint_format"), declared.get("format"))
    packs_as_awq = method == "awq"
    if method == "auto-round":
        packing = declared.get("packing_format", _AUTO_ROUND_GPTQ[0])
        less_one = packing in _AUTO_ROUND_GPTQ
        packs_as_awq = packing in _AUTO_ROUND_AWQ
        if packs_as_awq and ("bits", 8) in settings:
            raise _unsupported(model, method, "bits", 8)
    return Scheme(
        method=method,
        group_sizes=frozenset(size for size in sizes if isinstance(size, int) and size > 0),
        symmetric=bool(symmetries) and all(symmetries),
        zeros_less_one=less_one,
        packs_as_awq=packs_as_awq,
    )


def _declared(folder: Path, config: Json) -> Any:
    """Older checkpoints keep their settings in a file of their own."""
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "quantization"):
            if isinstance(holder, dict) and holder.get(key):
                return holder[key]
    own_files = {
        "hf_quant_config.json": "modelopt",
        "quantize_config.json": "gptq",
        "quant_config.json": "awq",
    }
    for name, method in own_files.items():
        if (folder / name).is_file():
            return {"quant_method": method} | read_json(folder / name)
    return None


def _method(declared: Any) -> str:
    if isinstance(declared, dict) and declared.get("quant_method"):
        return str(declared["quant_method"]).lower()
    if isinstance(declared, dict) and "quant_algo" in declared:
        return "modelopt"
    return "an unnamed method"


def _settings(declared: Json) -> Iterator[tuple[str, Any]]:
    """Yields the keys and values that bear on weights, those of single layers too."""
    for key, value in declared.items():
        yield key, value
        if isinstance(value, dict) and key not in _NOT_OF_WEIGHTS:
            yield from _settings(value)


def _scatters_groups(gptq: Json) -> bool:
    has_groups = gptq.get("group_size") != -1
    return bool(gptq.get("desc_act")) and has_groups and not gptq.get("static_groups")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unsupported(model: str, method: str, key: str, value: object) -> ModelLoadError:
    setting = f"a {key}" if isinstance(value, dict) else f"{key}={value!r}"
    return ModelLoadError(
        f"{model} is not supported: it is {_NAMES[method]} with {setting}", "model"
    )
