"""What a PEFT adapter's config says: which layers it changes, and with what rank and scale."""

import math
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ..weights.files import Json
from ..weights.peft_files import EMBEDDING

_Rank = Annotated[int, Meta(ge=1)]
_Number = TypeVar("_Number", int, float)

_ALL_LINEAR = "all-linear"
# These leave the base model's weights as they were. PiSSA and its like change them.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# These look like features. They count only in training, or with another key that is refused.
_NO_BEARING = {"eva_config", "runtime_config"}
# PEFT names its features so, a later one too. Any other unknown key is a trainer's note.
_FEATURE_NAME = re.compile(r"use_.*|.*_config")
# A feature must be off. These say what would be needed.
_FEATURES = {
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "lora_bias": "a trained bias",
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
}
_OFF: tuple[object, ...] = (None, False, [], {})


class UnusableAdapterError(Exception):
    """Says what is wrong with an adapter, as the rest of a sentence that starts with its name."""


class Settings(msgspec.Struct, frozen=True):
    """The keys that decide what a plain LoRA adapter does, with PEFT's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []

    @classmethod
    def of(cls, config: Json) -> "Settings":
        """Reads the content of adapter_config.json, and refuses all but plain LoRA."""
        for key, value in ({"peft_type": None} | config).items():
            if key not in cls.__struct_fields__ and (problem := _problem_with(key, value)):
                raise UnusableAdapterError(f"has {key}={value!r:.80} in its config: {problem}")
        given = {key: value for key, value in config.items() if value is not None}
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise UnusableAdapterError(f"has an invalid config: {error}") from None

    @property
    def lists_targets(self) -> bool:
        """Whether it says which modules it changes, and does not leave the choice to PEFT."""
        return self.target_modules not in (None, _ALL_LINEAR)

    def targets(self, module: str) -> bool:
        """Returns whether PEFT would adapt a module, given its name in transformers' model."""
        if _is_among(module, self.exclude_modules or []):
            return False
        if self.target_modules is None or not self.lists_targets:
            return True
        if not _is_among(module, self.target_modules):
            return False
        # A pattern or a full name already chooses its layers.
        is_exact = isinstance(self.target_modules, str) or module in self.target_modules
        return is_exact or self._is_in_a_chosen_layer(module)

    def targets_parameter(self, name: str) -> bool:
        """`name` is a stack of experts, or a module whose weight is meant."""
        return any(_is_among(each, self.target_parameters) for each in (name, f"{name}.weight"))

    def saves(self, module: str) -> bool:
        return any(name.endswith(module) for name in self.modules_to_save)

    def trained_tokens(self, module: str) -> list[int]:
        """A plain list is for the embedding."""
        indices = self.trainable_token_indices
        by_module = indices if isinstance(indices, dict) else {EMBEDDING: indices}
        return next((ids for name, ids in by_module.items() if name.endswith(module)), [])

    def rank(self, module: str) -> int:
        return _first_match(module, self.rank_pattern, default=self.r)

    def scale(self, module: str) -> float:
        alpha = _first_match(module, self.alpha_pattern, default=self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _is_in_a_chosen_layer(self, module: str) -> bool:
        chosen = self.layers_to_transform
        if chosen is None or chosen == []:
            return True
        lists = self.layers_pattern or ["[^.]*"]
        for name in [lists] if isinstance(lists, str) else lists:
            if match := _compiled(name, r"(?:^|.*?\.){}\.(?P<layer>\d+)\.").match(module):
                return int(match["layer"]) in ([chosen] if isinstance(chosen, int) else chosen)
        return False


def _problem_with(key: str, value: Any) -> str | None:
    """Says why a key that is not one of the `Settings` cannot have this value, if it cannot."""
    if key == "peft_type":
        return None if value == "LORA" else "only LORA can be applied"
    if key == "task_type":
        return None if value in (None, "CAUSAL_LM") else "only CAUSAL_LM can be served"
    if key == "bias":
        return None if value in (None, "none") else "trained biases cannot be applied"
    if key == "init_lora_weights":
        if value in _PLAIN_INITS:
            return None
        return "that changes the base model's weights, so have PEFT convert it to plain LoRA"
    if (
        key in _NO_BEARING
        or value in _OFF
        or not (key in _FEATURES or _FEATURE_NAME.fullmatch(key))
    ):
        return None
    return f"{_FEATURES.get(key, 'that setting')} cannot be applied"


def _is_among(module: str, names: list[str] | str) -> bool:
    """`names` are endings, or else one pattern for the whole name."""
    if isinstance(names, str):
        return bool(_compiled(names).fullmatch(module))
    return any(module == name or module.endswith(f".{name}") for name in names)


def _first_match(module: str, patterns: dict[str, _Number], default: _Number) -> _Number:
    for pattern, value in patterns.items():
        if _compiled(pattern, r"(.*\.)?({})$").match(module):
            return value
    return default


def _compiled(pattern: str, frame: str = "{}") -> re.Pattern[str]:
    try:
        return re.compile(frame.format(pattern))
    except re.error as error:
        message = f"has an invalid pattern {pattern!r:.80} in its config: {error.msg}"
        raise UnusableAdapterError(message) from None
