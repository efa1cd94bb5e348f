"""Checks of a config's values."""

from typing import Any


class UnsupportedConfigError(Exception):
    """A config is valid, but asks for something that the native layers would get wrong."""


class UnsupportedModelError(UnsupportedConfigError):
    """A config asks for something that the transformers backend cannot run either."""


def require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise UnsupportedConfigError(f"its {name} is {value!r} (supported: {choices})")


def require_positive(config: Any, *names: str) -> None:
    for name in names:
        if getattr(config, name) < 1:
            raise ValueError(f"{name} is {getattr(config, name)}, but must be at least 1")


def require_attention(config: Any, *kinds: str) -> None:
    """The scheduler counts a sequence's memory in blocks of keys, so some layer must have those."""
    if set(config.layer_types).isdisjoint(kinds):
        raise UnsupportedModelError("none of its layers has attention")
