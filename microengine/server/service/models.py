"""The names that a call may give as its `model`: the served model's own, and its adapters'."""

import reprlib
from typing import NamedTuple

from ...errors import InvalidInputError
from ...lora.registry import Adapter, LoraRegistry
from ..errors import UnknownModelError
from ..options import check_adapter_names

_MOST_SUGGESTED = 8


class ChosenModel(NamedTuple):
    """What one call runs on. It keeps its adapter, even if that is unloaded or replaced."""

    name: str
    adapter: Adapter | None


class Models:
    def __init__(self, served_name: str, adapters: LoraRegistry) -> None:
        check_adapter_names(adapters.names, served_name, "lora_modules")
        self.served_name = served_name
        self._adapters = adapters

    @property
    def names(self) -> list[str]:
        """The served model comes first, since some clients take the first that is listed."""
        return [self.served_name, *self._adapters.names]

    def choose(self, name: str | None) -> ChosenModel:
        """Refuses a name that is not served here. A call may also name none."""
        if name is None or name == self.served_name:
            # A PEFT folder that was given as the model is an adapter too.
            return ChosenModel(self.served_name, self._adapters.default)
        try:
            return ChosenModel(name, self._adapters.find(name))
        except InvalidInputError:
            raise self._unknown(name) from None

    def _unknown(self, name: str) -> UnknownModelError:
        names = self.names
        choices = " or ".join(map(repr, names[:_MOST_SUGGESTED]))
        if len(names) > _MOST_SUGGESTED:
            choices += f", or one of {len(names) - _MOST_SUGGESTED} other adapters"
        message = f"model {reprlib.repr(name)} is not served here; use {choices}"
        return UnknownModelError(message, "model")
