"""Reads a GGUF file's header, and checks it against the file. Nothing in it is trusted."""

import contextlib
import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy

from ...errors import ModelLoadError, one_line
from .block_types import TensorType, tensor_type

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MOST_HEADER_BYTES = 64 << 20  # four times that of Gemma 4, whose vocabulary is the largest
_MOST_ENTRIES = 1 << 16  # keys, and also tensors
_MOST_DIMENSIONS = 4

_STRING = 8
_ARRAY = 9
# The format character of each other type of value, which both struct and numpy understand.
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type: TensorType
    path: Path
    start: int  # in the file

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_weights * self.type.block_bytes

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes


Tensors = Mapping[str, TensorInfo]  # by name


class Header(NamedTuple):
    values: dict[str, Any]  # an array is a list if it holds strings, and else a numpy array
    tensors: list[TensorInfo]


def damaged(path: Path, problem: str) -> ModelLoadError:
    message = f"{path} is truncated or damaged ({problem}): delete it and download it again"
    return ModelLoadError(message, "model")


def starts_as_gguf(path: Path) -> bool:
    with _opened(path) as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_header(path: Path) -> Header:
    if not starts_as_gguf(path):
        raise damaged(path, "it does not start as a GGUF file does")
    with _opened(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return _Parser(path, content).parse()


def parse_header(path: Path, content: "_Bytes") -> Header:
    """Does the same for a file that is elsewhere."""
    if content[0 : len(_MAGIC)] != _MAGIC:
        raise damaged(path, "it does not start as a GGUF file does")
    return _Parser(path, content).parse()


class _Bytes(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ModelLoadError(f"cannot read {path}: {one_line(error)}", "model") from error


class _Parser:
    def __init__(self, path: Path, content: _Bytes) -> None:
        self._path = path
        self._content = content
        self._position = len(_MAGIC)
        self._end = min(len(content), _MOST_HEADER_BYTES)
        self._reading = "the header"  # for error messages

    def parse(self) -> Header:
        version = self._scalar("I")
        if version not in _VERSIONS:
            problem = (
                f"is of GGUF version {version}, and not a little-endian file of version 2 or 3"
            )
            raise ModelLoadError(f"{self._path} {problem}", "model")
        num_tensors = self._scalar("Q")
        num_values = self._scalar("Q")
        if max(num_tensors, num_values) > _MOST_ENTRIES:
            raise self._damaged(f"claims {num_tensors} tensors and {num_values} keys")

        values = {}
        for _ in range(num_values):
            key = self._name("key")
            values[key] = self._value(self._scalar("I"))
        tensors = [self._tensor() for _ in range(num_tensors)]
        return Header(values, self._placed(tensors, values.get("general.alignment")))

    def _tensor(self) -> TensorInfo:
        name = self._name("tensor")
        num_dimensions = self._scalar("I")
        if not 1 <= num_dimensions <= _MOST_DIMENSIONS:
            raise self._damaged(f"has {num_dimensions} dimensions")
        shape = [self._scalar("Q") for _ in range(num_dimensions)][::-1]
        kind = self._type(self._scalar("I"))
        if 0 in shape or shape[-1] % kind.block_weights:
            raise self._damaged(f"has shape {shape}, which is not made of {kind.name} blocks")
        return TensorInfo(name, tuple(shape), kind, self._path, start=self._scalar("Q"))

    def _type(self, number: int) -> TensorType:
        problem = "which is unknown or not supported"
        try:
            if kind := tensor_type(number):
                return kind
        except ImportError:
            problem = "which needs a decoder from: pip install 'microengine[gguf]'"
        message = f"{self._reading} in {self._path} has type {number}, {problem}"
        raise ModelLoadError(message, "model")

    def _placed(self, tensors: list[TensorInfo], alignment: object) -> list[TensorInfo]:
        """Checks that the tensors lie end to end, and counts their starts from the file's."""
        if alignment is None:
            alignment = _DEFAULT_ALIGNMENT
        if not isinstance(alignment, int) or alignment < 1:
            raise damaged(self._path, "general.alignment is not a positive number")
        data_start = self._position + -self._position % alignment

        expected = 0
        for tensor in sorted(tensors, key=lambda tensor: tensor.start):
            if tensor.start != expected:  # so either it or the one before is wrong
                following = f"tensor {tensor.name!r} starts at {tensor.start}"
                raise self._damaged(f"ends at {expected}, but {following}")
            self._reading = f"tensor {tensor.name!r}"
            if data_start + tensor.start + tensor.num_bytes > len(self._content):
                raise self._damaged("ends after the file does")
            expected += tensor.num_bytes + -tensor.num_bytes % alignment
        return [tensor._replace(start=data_start + tensor.start) for tensor in tensors]

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._scalar(self._format(kind))

        item_kind = self._scalar("I")
        count = self._scalar("Q")
        if item_kind == _STRING:
            self._require(count * _LENGTH.size)
            return [self._string() for _ in range(count)]
        dtype = numpy.dtype("<" + self._format(item_kind))
        return numpy.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _format(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._damaged(f"has a value of type {kind}")
        return _SCALARS[kind]

    def _name(self, of: str) -> str:
        self._reading = "the header"
        name = self._string()
        self._reading = f"{of} {name[:80]!r}"
        return name

    def _string(self) -> str:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        return self._take(length).decode(errors="replace")

    def _scalar(self, format: str) -> Any:
        return struct.unpack("<" + format, self._take(struct.calcsize("<" + format)))[0]

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._position += size
        return self._content[self._position - size : self._position]

    def _require(self, size: int) -> None:
        if self._position + size > len(self._content):
            raise self._damaged("ends after the file does")
        if self._position + size > self._end:
            raise self._damaged(f"makes the header larger than {_MOST_HEADER_BYTES >> 20} MiB")

    def _damaged(self, problem: str) -> ModelLoadError:
        return damaged(self._path, f"{self._reading} {problem}")
