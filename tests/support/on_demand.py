"""Modules that are imported when a test uses them, so that the GPU tests need none of them."""

import importlib


class OnDemand:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # which pytest asks of all that it collects
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


av = OnDemand("av")
Image = OnDemand("PIL.Image")
tiny_gguf = OnDemand("tiny_gguf")
tiny_schemes = OnDemand("tiny_schemes")
