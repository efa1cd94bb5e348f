"""Presents a quantised checkpoint under the names that a dense one has."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..safetensors import FLOAT_TYPES, SafetensorsSource
from ..source import Stored
from .config import Scheme
from .granite_experts import unstack_experts
from .integers import Awq, Gptq, PackQuantized
from .matrix import FLOATS, StoredMatrix
from .small_floats import MX_GROUP, Float4, ScaledBytes, mxfp4_weight

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_ROWS_IN_STACK = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}


class _StackedExpert(NamedTuple):
    """A part of one of gpt-oss's MXFP4 stacks, in which gate and up rows alternate."""

    stack: str
    number: int
    rows: slice
    is_bias: bool


class QuantizedSource(SafetensorsSource):
    """Reads each quantised matrix from the several tensors that it is stored as."""

    mixes_types = True

    def __init__(self, paths: Sequence[Path], scheme: Scheme) -> None:
        super().__init__(paths)
        unstack_experts(self.entries)
        self._scheme = scheme
        self.quantization = scheme.name

    def __contains__(self, name: str) -> bool:
        return name in self.entries or bool(self._form(name) or self._stacked_expert(name))

    def check(self, name: str, shape: Sequence[int]) -> None:
        if expert := self._stacked_expert(name):
            self._check_stack(expert, shape)
        elif self._matrix(name, shape) is None:
            super().check(name, shape)

    def read(self, name: str, shape: Sequence[int]) -> Stored:
        if matrix := self._matrix(name, shape):
            return matrix.read()
        self.check(name, shape)
        expert = self._stacked_expert(name)
        if expert is None:
            return self.load(name)

        own = (expert.number, expert.rows)
        if expert.is_bias:
            return self.load(f"{expert.stack}_bias")[own]
        packed = self.load(f"{expert.stack}_blocks")[own].flatten(1)
        return mxfp4_weight(packed, self.load(f"{expert.stack}_scales")[own])

    def _matrix(self, name: str, shape: Sequence[int]) -> StoredMatrix | None:
        form = self._form(name)
        if form is None or len(shape) != 2:
            return None
        return form(self, self._scheme, name.removesuffix(".weight"), shape)

    def _form(self, name: str) -> type[StoredMatrix] | None:
        """Returns how a layer's weight is stored, or None if it is dense or missing."""
        if not name.endswith(".weight"):
            return None
        if f"{name.removesuffix('.weight')}.qweight" in self.entries:
            return Awq if self._scheme.packs_as_awq else Gptq
        entry = self.entries.get(f"{name}_packed") or self.entries.get(name)
        if entry is None or entry.type in FLOAT_TYPES:
            return None
        forms: dict[str, type[StoredMatrix]] = {"I32": PackQuantized, "U8": Float4}
        return forms.get(entry.type, ScaledBytes)

    def _stacked_expert(self, name: str) -> _StackedExpert | None:
        match = _EXPERT.fullmatch(name)
        if match is None:
            return None
        experts, index, projection, leaf = match.groups()
        stack = f"{experts}.down_proj" if projection == "down" else f"{experts}.gate_up_proj"
        if f"{stack}_blocks" not in self.entries:
            return None
        return _StackedExpert(stack, int(index), _ROWS_IN_STACK[projection], leaf == "bias")

    def _check_stack(self, expert: _StackedExpert, shape: Sequence[int]) -> None:
        stored = self.entry(f"{expert.stack}_blocks").shape
        count = max([*stored[:1], expert.number + 1])
        rows = shape[0] * (expert.rows.step or 1)
        if expert.is_bias:
            self.expect(f"{expert.stack}_bias", FLOATS, [count, rows])
            return
        groups, left_over = divmod(shape[1], MX_GROUP)
        if left_over:
            raise self.fault(f"{expert.stack}_blocks", f"cannot hold rows of {shape[1]} weights")
        self.expect(f"{expert.stack}_blocks", ["U8"], [count, rows, groups, MX_GROUP // 2])
        self.expect(f"{expert.stack}_scales", ["U8"], [count, rows, groups])
