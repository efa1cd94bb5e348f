"""The forms that pack integer codes into 32-bit words."""

import math

import torch
from torch import Tensor

from microengine_kernels.blocks import BlockWeight, nibbles

from .matrix import FLOATS, WORD_BITS, StoredMatrix, integer_weight

_WORDS = ["I32"]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs is


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` codes of each row. A word's first code is its lowest."""
    packed = words.contiguous().view(torch.uint8)
    return (nibbles(packed) if bits == 4 else packed)[:, :count]


def _num_words(count: int, bits: int) -> int:
    return math.ceil(count * bits / WORD_BITS)


class Awq(StoredMatrix):
    """Has a row for each input, and packs along the outputs."""

    def check(self) -> None:
        words = _num_words(self.outputs, 4)
        self.expect("qweight", _WORDS, self.inputs, words)
        num_groups = math.prod(self.shape("scales")[:1])
        self.expect("scales", FLOATS, num_groups, self.outputs)
        self.expect("qzeros", _WORDS, num_groups, words)
        self.group = self.group_size("scales", num_groups)

    def read(self) -> BlockWeight:
        scales = self.load("scales").T
        return integer_weight(self._codes("qweight"), 4, self.group, scales, self._codes("qzeros"))

    def _codes(self, part: str) -> Tensor:
        by_output = nibbles(self.load(part).view(torch.uint8)).T.contiguous()
        by_word: Tensor = by_output.unflatten(0, (-1, 8))
        return by_word[:, _AWQ_PLACES].flatten(0, 1)[: self.outputs]


class Gptq(StoredMatrix):
    """Has a column for each output. It packs codes along the inputs, and zeros along outputs."""

    def check(self) -> None:
        self.bits = 8 if self.shape("qweight")[:1] == [_num_words(self.inputs, 8)] else 4
        self.expect("qweight", _WORDS, _num_words(self.inputs, self.bits), self.outputs)
        num_groups = math.prod(self.shape("scales")[:1])
        self.expect("scales", FLOATS, num_groups, self.outputs)
        if not self.scheme.symmetric:
            self.expect("qzeros", _WORDS, num_groups, _num_words(self.outputs, self.bits))
        self.group = self.group_size("scales", num_groups)
        self.check_groups_are_in_order("g_idx", self.group)

    def read(self) -> BlockWeight:
        codes = _unpack(self.load("qweight").T, self.bits, self.inputs)
        return integer_weight(codes, self.bits, self.group, self.load("scales").T, self._zeros())

    def _zeros(self) -> Tensor | None:
        if self.scheme.symmetric:  # some such files store another version than they declare
            return None
        words = self.load("qzeros")
        if self.scheme.zeros_less_one:  # adding to the whole word undoes a borrow too
            words = words + (0x11111111 if self.bits == 4 else 0x01010101)
        return _unpack(words, self.bits, self.outputs).T


class PackQuantized(StoredMatrix):
    """Is compressed-tensors' form. It has a row for each output, and packs as GPTQ does."""

    def check(self) -> None:
        self.bits = 8 if self.shape("weight_packed")[1:] == [_num_words(self.inputs, 8)] else 4
        self.expect("weight_packed", _WORDS, self.outputs, _num_words(self.inputs, self.bits))
        num_groups = math.prod(self.shape("weight_scale")[1:])
        self.expect("weight_scale", FLOATS, self.outputs, num_groups)
        if self.has("weight_zero_point"):
            self.expect(
                "weight_zero_point", _WORDS, _num_words(self.outputs, self.bits), num_groups
            )
        self.group = self.group_size("weight_scale", num_groups)
        self.check_groups_are_in_order("weight_g_idx", self.group)

    def read(self) -> BlockWeight:
        codes = _unpack(self.load("weight_packed"), self.bits, self.inputs)
        zeros = None
        if self.has("weight_zero_point"):
            zeros = _unpack(self.load("weight_zero_point").T, self.bits, self.outputs).T
        return integer_weight(codes, self.bits, self.group, self.load("weight_scale"), zeros)
