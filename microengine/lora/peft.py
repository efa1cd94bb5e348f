"""Reads an adapter as PEFT saves it, and refuses any part of it that would not be applied."""

import re
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ..errors import ModelLoadError, one_line
from ..models.decoder import Decoder
from ..models.model import Model
from ..weights.files import read_json
from ..weights.peft_files import CONFIG_FILE, WEIGHT_FILE, find_adapter
from ..weights.safetensors import FLOAT_TYPES, plain_name
from .lora import LinearWeights, Lora, Update, linear_weights
from .settings import Settings, UnusableAdapterError

_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<letter>[AB])\.weight")
# PEFT saves the embedding and the output layer whole, if either is among the targets.
_VOCABULARY = re.compile(
    r"base_model\.model\.(?P<module>(.+\.)?(embed_tokens|lm_head))(\.base_layer)?\.weight"
)
_LAYERS = "model.layers."  # how the plain names of the decoder's layers start


def read_lora(place: str, model: Model) -> Lora:
    """Reads a folder or a hub name, and checks it against the model. Any thread may call it."""
    try:
        if not isinstance(model, Decoder):
            raise UnusableAdapterError(
                "cannot be applied: the model runs on transformers' layers, and LoRA needs ours"
            )
        folder = find_adapter(place)
        settings = Settings.of(read_json(folder / CONFIG_FILE))
        return Lora(_updates(_read_tensors(folder / WEIGHT_FILE), settings, model))
    except UnusableAdapterError as error:
        raise ModelLoadError(f"the adapter {place} {error}", "lora") from None
    except ModelLoadError as error:
        raise ModelLoadError(str(error), "lora") from error


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """The file is read and not mapped, so a trainer may write over it at once."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except Exception as error:  # the library raises several unrelated types
        raise UnusableAdapterError(f"has an unreadable {path.name}: {one_line(error)}") from error


def _updates(tensors: dict[str, Tensor], settings: Settings, model: Decoder) -> dict[str, Update]:
    by_module: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        if tensor.dtype not in FLOAT_TYPES.values():
            raise UnusableAdapterError(f"has {name} as {tensor.dtype}, not as 16- or 32-bit floats")
        if match := _FACTOR.fullmatch(name):
            by_module[match["module"]][match["letter"]] = tensor
        elif match := _VOCABULARY.fullmatch(name):
            _check_is_unchanged(match["module"], tensor, model)
        elif ".lora_embedding_" in name:
            raise UnusableAdapterError(f"has {name}: LoRA on an embedding cannot be applied")
        else:
            raise UnusableAdapterError(f"has the tensor {name}, which is no part of plain LoRA")

    weights = linear_weights(model)
    updates = {}
    modules = []
    for module, factors in by_module.items():
        for letter in {"A", "B"} - factors.keys():
            raise UnusableAdapterError(f"has no lora_{letter} for {module}")
        if _is_untrained_encoder(module, factors["B"]):
            continue
        if _weight_name(module) in updates:
            raise UnusableAdapterError(f"changes {module} twice, under two names")
        updates[_weight_name(module)] = _update(
            module, factors, settings, weights, model.precision.dtype
        )
        modules.append(module)
    if not updates:
        raise UnusableAdapterError("changes no layer of the decoder")
    _check_none_is_missing(modules, settings, weights)
    return updates


def _weight_name(module: str) -> str:
    """Returns the name that the loader has for a module's weight."""
    return plain_name(f"{module}.weight")


def _is_untrained_encoder(module: str, up: Tensor) -> bool:
    """Targets such as q_proj also match a media encoder, where training on text leaves B at 0."""
    is_encoder = re.search(r"(^|\.)(vis(ion|ual)|audio)[^.]*\.", module)
    return bool(is_encoder) and not up.any()


def _update(
    module: str,
    factors: dict[str, Tensor],
    settings: Settings,
    weights: LinearWeights,
    dtype: torch.dtype,
) -> Update:
    places = weights.get(_weight_name(module))
    if not places:
        raise UnusableAdapterError(f"changes {module}, {_why_unreachable(module)}")
    if not settings.targets(module):
        raise UnusableAdapterError(f"has factors for {module}, which its config does not target")

    outputs, inputs = places[0].part.shape
    rank = settings.rank(module)
    update = Update(factors["A"].to(dtype), factors["B"].to(dtype), settings.scale(module))
    for letter, factor, shape in (
        ("A", update.down, [rank, inputs]),
        ("B", update.up, [outputs, rank]),
    ):
        if list(factor.shape) != shape:
            raise UnusableAdapterError(
                f"has lora_{letter} of {module} with shape {list(factor.shape)}, "
                f"but this model and a rank of {rank} imply {shape}"
            )
        if not factor.isfinite().all():
            raise UnusableAdapterError(
                f"has values in lora_{letter} of {module} that are not finite in {dtype}"
            )
    if not abs(update.scale) <= torch.finfo(torch.float32).max:  # NaN is not
        raise UnusableAdapterError(f"has a lora_alpha for {module} that is not finite")
    return update


def _why_unreachable(module: str) -> str:
    if ".experts." in module:
        return "but LoRA cannot be applied to routed experts"
    if module.endswith(".kv_b_proj"):
        return "but latent attention folds that matrix into others, so LoRA cannot be applied to it"
    return "which is no linear layer of this model's decoder"


def _check_is_unchanged(module: str, saved: Tensor, model: Decoder) -> None:
    """Refuses a copy of the embedding or of the output layer that is not the base model's."""
    own = model.stored_vocabulary(_weight_name(module))
    if own is None or not torch.equal(own.to(saved.dtype), saved):
        raise UnusableAdapterError(
            f"holds a whole weight for {module} that is not this model's, which cannot be applied; "
            "if it was not trained, save the adapter with save_embedding_layers=False"
        )


def _check_none_is_missing(modules: list[str], settings: Settings, weights: LinearWeights) -> None:
    """Refuses an adapter whose config targets a layer that it has no factors for."""
    if not settings.lists_targets:
        return
    # The config matches the adapter's own names, which are longer for a multimodal model.
    in_layers = [module for module in modules if _weight_name(module).startswith(_LAYERS)]
    prefix = in_layers[0].partition("layers.")[0] if in_layers else "model."
    present = set(map(_weight_name, modules))
    for name in weights:
        module = re.sub(r"^model\.", lambda _: prefix, name.removesuffix(".weight"))
        if name not in present and settings.targets(module):
            raise UnusableAdapterError(f"has no factors for {module}, which its config targets")
