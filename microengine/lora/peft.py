"""Reads an adapter as PEFT saves it, and refuses any part of it that would not be applied."""

import math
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
from ..weights.peft_files import CONFIG_FILE, HEAD, TABLE_PART, WEIGHT_FILE, find_adapter
from ..weights.safetensors import FLOAT_TYPES, plain_name
from .lora import LinearWeights, Lora, Update, linear_weights
from .settings import Settings, UnusableAdapterError
from .vocabulary import read_vocabulary

_FACTOR = re.compile(
    r"base_model\.model\.(?P<module>.+)\.lora_(?P<letter>[AB])(\.default)?\.weight"
)
# PEFT wraps a module once for each of its parameters, in this order from the inside.
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_WRAPPER = ".base_layer"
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
        return _lora(_read_tensors(folder / WEIGHT_FILE), settings, model)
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


def _lora(tensors: dict[str, Tensor], settings: Settings, model: Decoder) -> Lora:
    by_module: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    tables: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        if tensor.dtype not in FLOAT_TYPES.values():
            raise UnusableAdapterError(f"has {name} as {tensor.dtype}, not as 16- or 32-bit floats")
        if match := _FACTOR.fullmatch(name):
            by_module[_parameter_of(match["module"], settings)][match["letter"]] = tensor
        elif match := TABLE_PART.fullmatch(name):
            tables[match["table"]][match["part"]] = tensor
        elif not name.endswith(".original_module.weight"):  # which a saved module replaces
            raise UnusableAdapterError(f"has the tensor {name}, which is no part of plain LoRA")

    updates = _updates(by_module, settings, model)
    embeddings, of_head = read_vocabulary(tables, settings, model)
    if of_head:
        name = f"{HEAD}.weight"
        updates[name] = _joined(of_head, updates[name]) if name in updates else of_head
    if not (updates or embeddings):
        raise UnusableAdapterError("changes no layer of the decoder")
    return Lora(updates, embeddings)


def _joined(plain: Update, scaled: Update) -> Update:
    up = torch.cat([plain.up, scaled.up * scaled.scale], dim=1)
    return Update(torch.cat([plain.down, scaled.down]), up, scale=1.0)


def _parameter_of(module: str, settings: Settings) -> str:
    """Returns the name of the stack of experts that a wrapper is for, or else the module's own."""
    experts = module.replace(_WRAPPER, "")
    if not experts.endswith(".experts"):
        return module
    targets = [name for name in _STACKS if settings.targets_parameter(f"{experts}.{name}")]
    depth = module.count(_WRAPPER)
    return f"{experts}.{targets[-1 - depth]}" if depth < len(targets) else module


def _updates(
    by_module: dict[str, dict[str, Tensor]], settings: Settings, model: Decoder
) -> dict[str, Update]:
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
    _check_none_is_missing(modules, settings, weights)
    return updates


def _weight_name(module: str) -> str:
    """Returns the name that the loader has for a module's weight."""
    is_stack = module.endswith(tuple(f".experts.{name}" for name in _STACKS))
    return plain_name(module if is_stack else f"{module}.weight")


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
    if not (settings.targets(module) or settings.targets_parameter(module)):
        raise UnusableAdapterError(f"has factors for {module}, which its config does not target")

    *experts, outputs, inputs = places[0].part.shape
    if places[0].part.transposed:
        inputs, outputs = outputs, inputs
    rank = settings.rank(module)
    all_ranks = rank * math.prod(experts)
    update = Update(factors["A"].to(dtype), factors["B"].to(dtype), settings.scale(module))
    for letter, factor, shape in (
        ("A", update.down, [all_ranks, inputs]),
        ("B", update.up, [outputs, all_ranks]),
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
    if experts:  # A's ranks go by expert, and B's experts go by rank
        down = update.down.view(-1, rank, inputs)
        return Update(down, update.up.view(outputs, rank, -1).permute(2, 0, 1), update.scale)
    return update


def _why_unreachable(module: str) -> str:
    if module.endswith(".kv_b_proj"):
        return "but latent attention folds that matrix into others, so LoRA cannot be applied to it"
    return "which is no linear layer of this model's decoder"


def _check_none_is_missing(modules: list[str], settings: Settings, weights: LinearWeights) -> None:
    """Refuses an adapter whose config targets a layer that it has no factors for."""
    if not settings.lists_targets:
        return
    # The config matches the adapter's own names, which are longer for a multimodal model.
    in_layers = [module for module in modules if _weight_name(module).startswith(_LAYERS)]
    prefix = in_layers[0].partition("layers.")[0] if in_layers else "model."
    present = set(map(_weight_name, modules))
    for name, places in weights.items():
        if places[0].target.place_in_stack is not None:  # as stacks, they are no modules
            continue
        module = re.sub(r"^model\.", lambda _: prefix, name.removesuffix(".weight"))
        if name not in present and settings.targets(module):
            raise UnusableAdapterError(f"has no factors for {module}, which its config targets")
