"""Presents a GGUF file's tensors as transformers has them."""

import math
import mmap
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from microengine_kernels.blocks import BlockWeight

from ...errors import ModelLoadError
from ..mapped_table import MappedTable, TablePart
from ..precision import Precision
from ..source import Source, Stored
from .conversion import as_floats, restore
from .header import TensorInfo, damaged
from .names import Share, TensorLocation, places_of

ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE_FACTORS = {
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
_TABLE = "per_layer_token_embd.weight"  # of n-grams, in a model that has those
_KV_B = "kv_b_proj.weight"  # of latent attention, which the file has in two parts


class _Rows(NamedTuple):
    """Some rows of a stored tensor, counted through all of its outer dimensions."""

    tensor: TensorInfo
    first: int
    height: int
    width: int


def read_rows(tensor: TensorInfo, first: int, count: int) -> Stored:
    """Returns `[count, width]` weights. Only they are mapped, and only while they are in use."""
    start = tensor.start + first * tensor.row_bytes
    skipped = start % mmap.ALLOCATIONGRANULARITY
    size = skipped + count * tensor.row_bytes
    with tensor.path.open("rb") as file:
        try:
            mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start - skipped)
        except ValueError:
            raise damaged(tensor.path, f"tensor {tensor.name!r} ends after the file does") from None
    raw = torch.frombuffer(mapped, dtype=torch.uint8, offset=skipped)
    return tensor.type.decode(raw.view(count, -1, tensor.type.block_bytes))


class GgufSource(Source):
    """`config` is the content that the model's config.json would have."""

    mixes_types = True

    def __init__(self, tensors: dict[str, TensorInfo], config: dict[str, Any]) -> None:
        self._tensors = tensors
        self._config = config
        self._num_blocks: int = config["num_hidden_layers"]
        self._path = next(iter(tensors.values())).path
        self._used: defaultdict[str, dict[str, int]] = defaultdict(dict)  # weights, by both names

        self._mapped = [_TABLE] if config.get("ple_layer_ids") else []
        self._in_memory = [tensor for name, tensor in tensors.items() if name not in self._mapped]

        weights = Counter[Any]()  # by type
        for tensor in self._in_memory:
            weights[tensor.type] += math.prod(tensor.shape)
        commonest = weights.most_common(1)[0][0]
        # Some models' activations overflow float16.
        self.dtype = torch.bfloat16 if commonest.is_quantized else commonest.dense_dtype
        quantized = [kind.name for kind, _ in weights.most_common() if kind.is_quantized]
        self.quantization = "+".join(quantized) or None

    def __contains__(self, name: str) -> bool:
        return self._place(name) is not None

    def check(self, name: str, shape: Sequence[int]) -> None:
        parts = self._kv_b_parts(name) if name.endswith(_KV_B) else {name: shape}
        for part, part_shape in parts.items():
            self._locate(part, part_shape)

    def read(self, name: str, shape: Sequence[int]) -> Stored:
        if name.endswith(_KV_B):
            return self._read_kv_b(name).view(shape)
        rows = self._locate(name, shape)
        tensor = rows.tensor
        if rows.width == 1 and tensor.shape[-1] > 1:  # a part of a vector, or of a stack of them
            tensor = tensor._replace(shape=(*tensor.shape, 1))
        stored = read_rows(tensor, rows.first, rows.height)
        if not isinstance(stored, BlockWeight):
            stored = stored.view(shape)
        elif list(stored.shape) != list(shape):
            stored = stored.dequantize().view(shape)
        return restore(name, stored, self._config)

    def integers(self, name: str, count: int) -> list[int]:
        """The file has them as metadata."""
        values: list[int] = self._config[name.rpartition(".")[2]]
        if len(values) != count or not all(
            type(each) is int and 0 <= each < 2**63 for each in values
        ):
            raise ModelLoadError(f"{self._path} must give {name} {count} whole numbers", "model")
        return values

    def mapped_table(self, name: str, width: int) -> MappedTable:
        table = self._tensors.get(_TABLE)
        if table is None or table.shape[1:] != (width,):
            raise ModelLoadError(f"{self._path} has no tensor {_TABLE} of width {width}", "model")
        kind = table.type
        return MappedTable(
            [TablePart(table.path, table.start, table.num_rows)],
            table.row_bytes,
            lambda raw: as_floats(kind.decode(raw.view(len(raw), -1, kind.block_bytes))).view(
                -1, width
            ),
        )

    def bytes_in_memory(self, precision: Precision) -> int:
        total = 0.0
        for tensor in self._in_memory:
            if dtype := tensor.type.dense_dtype:
                total += math.prod(tensor.shape) * precision.bytes_per_weight(dtype)
            else:
                total += tensor.num_bytes
        return int(total)

    def check_all_are_used(self) -> None:
        optional = [ROPE_DIVISORS, *self._mapped]
        for block in range(
            self._num_blocks - self._config.get("num_kv_shared_layers", 0), self._num_blocks
        ):
            optional += [f"blk.{block}.attn_k", f"blk.{block}.attn_v"]  # which llama.cpp skips too
        if self._config["rope_parameters"].get("rope_type") == "longrope":
            optional += LONGROPE_FACTORS.values()
        if "mtp.fc.weight" in self:
            optional.append(f"blk.{self._num_blocks}.")
        for name, tensor in self._tensors.items():
            used = sum(self._used[name].values())
            if used == math.prod(tensor.shape) or name.startswith(tuple(optional)):
                continue
            if used:
                raise self._fault(tensor, f"has shape {list(tensor.shape)}, which is too large")
            raise self._fault(tensor, "belongs to no layer that the metadata describes")

    def _kv_b_parts(self, name: str) -> dict[str, Sequence[int]]:
        """Returns the name and shape of each head's keys, transposed, and then of its values."""
        config = self._config
        rank = config["kv_lora_rank"]
        shapes = {
            "k_b_proj": (rank, config["qk_nope_head_dim"]),
            "v_b_proj": (config["v_head_dim"], rank),
        }
        return {
            name.replace("kv_b_proj", f"heads.{head}.{part}"): shape
            for head in range(config["num_attention_heads"])
            for part, shape in shapes.items()
        }

    def _read_kv_b(self, name: str) -> torch.Tensor:
        matrices = []
        for part, shape in self._kv_b_parts(name).items():
            matrix = as_floats(self.read(part, shape))
            matrices.append(matrix.T if "k_b_proj" in part else matrix)
        return torch.cat(matrices)

    def _place(self, name: str) -> TensorLocation | None:
        places = places_of(name, self._num_blocks)
        return next((place for place in places if place.tensor in self._tensors), None)

    def _locate(self, name: str, shape: Sequence[int]) -> _Rows:
        place = self._place(name)
        if place is None:
            expected = [each.tensor for each in places_of(name, self._num_blocks)] or [name]
            raise ModelLoadError(f"{self._path} has no tensor {expected[0]}", "model")
        tensor = self._tensors[place.tensor]

        # Both sides are seen as matrices. A vector is a column.
        count = shape[0]
        width = math.prod(shape[1:])
        sizes = list(tensor.shape)
        num_experts = sizes.pop(0) if place.expert is not None else 1
        if count == 1 and sizes == [width]:  # one row, stored as a vector
            sizes = [1, width]
        if width == 1 and place.share is Share.ALL:  # a vector may be stored by group
            sizes = [math.prod(sizes)]
        stored_count = math.prod(sizes[:1])
        first = {
            Share.ALL: 0 if stored_count == count else -1,
            Share.FIRST: 0,
            Share.BEFORE_LAST: stored_count - 2 * count,
            Share.LAST: stored_count - count,
        }[place.share]

        expert = place.expert or 0
        is_whole_blocks = width % tensor.type.block_weights == 0
        fits = 0 <= first <= stored_count - count and expert < num_experts and is_whole_blocks
        if not fits or len(sizes) > 2 or math.prod(sizes[1:]) != width:
            implied = f"{list(shape)} for {name}"
            raise self._fault(
                tensor, f"has shape {list(tensor.shape)}, but the metadata implies {implied}"
            )
        self._used[tensor.name][name] = count * width
        return _Rows(tensor, expert * stored_count + first, count, width)

    def _fault(self, tensor: TensorInfo, problem: str) -> ModelLoadError:
        return ModelLoadError(f"tensor {tensor.name[:80]!r} in {tensor.path} {problem}", "model")
