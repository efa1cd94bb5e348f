"""Checkpoints with random weights, for benchmarks that need no network."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import tokenizers
import torch
import transformers

from microengine.weights.folder import FolderFiles
from microengine.weights.precision import Precision
from microengine.weights.source import Source

Shape = dict[str, Any]  # keywords of a config, whose `model_type` is qwen3 by default

QWEN3_06B: Shape = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
QWEN3_8B: Shape = QWEN3_06B | {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B: Shape = QWEN3_8B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_35B_A3B: Shape = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "full_attention_interval": 4,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248_320,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
}
TOY: Shape = QWEN3_06B | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
}

_FILE_BYTES = 2**30  # a file's tensors are all in memory at once
_WEIGHT_SPREAD = 0.02


def toy_of(shape: Shape) -> Shape:
    """Returns a tiny model with the same kinds of layer."""
    small = TOY | {
        "full_attention_interval": 2,
        "num_experts": 16,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "tie_word_embeddings": shape["tie_word_embeddings"],
    }
    return {name: small.get(name, value) for name, value in shape.items()}


def config_of(shape: Shape) -> Any:
    return transformers.AutoConfig.for_model(
        **{"model_type": "qwen3"} | shape, dtype=torch.bfloat16
    )


def save_model(folder: str, shape: Shape, device: torch.device | str = "cpu") -> None:
    """Saves a model of this shape in bfloat16. Its weights are sampled on `device`."""
    config = config_of(shape)
    _save_config_and_tokenizer(folder, config)
    _save_weights(Path(folder), config, device)


def save_without_weights(folder: str, shape: Shape) -> None:
    """Saves a model that an engine can start only within `weights_in_memory`."""
    _save_config_and_tokenizer(folder, config_of(shape))
    safetensors.torch.save_file({}, Path(folder, "model.safetensors"))


@contextlib.contextmanager
def weights_in_memory(device: torch.device | str) -> Iterator[None]:
    """Makes each engine that starts meanwhile sample its matrices on `device`, and read no file."""
    with mock.patch.object(FolderFiles, "open_weights", lambda _: _Drawn(device)):
        yield


class _Drawn(Source):
    """A checkpoint with normal matrices and vectors of one, which are made as they are read."""

    dtype = torch.bfloat16

    def __init__(self, device: torch.device | str) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False  # so a layer takes its usual names, and a tied model has one table

    def check(self, name: str, shape: Sequence[int]) -> None:
        """It has whatever is asked for."""

    def bytes_in_memory(self, precision: Precision) -> int:
        return 0  # so the engine does not check that they will fit

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        if len(shape) != 2:
            return torch.ones(shape, dtype=self.dtype)
        matrix = torch.empty(shape, dtype=self.dtype, device=self._generator.device)
        return matrix.normal_(std=_WEIGHT_SPREAD, generator=self._generator)


def _save_config_and_tokenizer(folder: str, config: Any) -> None:
    """The tokenizer spells token 7 as "t7"."""
    config.save_pretrained(folder)
    vocabulary = {f"t{index}": index for index in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _save_weights(folder: Path, config: Any, device: torch.device | str) -> None:
    """Writes weights as transformers initialises them: normal matrices, and norms of one."""
    generator = torch.Generator(device).manual_seed(0)
    weight_map = {}
    for file_name, sizes in _deal_into_files(config).items():
        tensors = {}
        for name, size in sizes.items():
            tensors[name] = torch.ones(size, dtype=torch.bfloat16, device=device)
            if len(size) > 1:
                tensors[name].normal_(std=config.initializer_range, generator=generator)
            weight_map[name] = file_name
        safetensors.torch.save_file(tensors, folder / file_name, metadata={"format": "pt"})

    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _deal_into_files(config: Any) -> dict[str, dict[str, torch.Size]]:
    """Returns the names and sizes of the weights that each file is to hold."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    files: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    offset = 0
    for name, weight in model.named_parameters():  # which lists a tied matrix once
        files[f"model-{offset // _FILE_BYTES:05}.safetensors"][name] = weight.shape
        offset += weight.nbytes
    return files
