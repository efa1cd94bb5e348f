"""Checkpoints with random weights, for benchmarks that need no network."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

Shape = dict[str, Any]  # keywords of `Qwen3Config`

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
TOY: Shape = QWEN3_06B | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
}

_FILE_BYTES = 2**30  # a file's tensors are all in memory at once


def save_model(folder: str, shape: Shape, device: torch.device | str = "cpu") -> None:
    """Saves a Qwen3 of this shape in bfloat16, with a tokenizer that spells token 7 as "t7".

    The weights are drawn on `device`, a file at a time.
    """
    config = transformers.Qwen3Config(**shape)
    config.architectures = ["Qwen3ForCausalLM"]
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    _save_weights(Path(folder), config, device)

    vocabulary = {f"t{index}": index for index in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _save_weights(
    folder: Path, config: transformers.Qwen3Config, device: torch.device | str
) -> None:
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


def _deal_into_files(config: transformers.Qwen3Config) -> dict[str, dict[str, torch.Size]]:
    """Returns the names and sizes of the weights that each file is to hold."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    files: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    offset = 0
    for name, weight in model.named_parameters():  # which lists a tied matrix once
        files[f"model-{offset // _FILE_BYTES:05}.safetensors"][name] = weight.shape
        offset += weight.nbytes
    return files
