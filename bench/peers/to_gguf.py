"""Writes a Llama checkpoint with a byte-level BPE tokenizer (SmolLM2) as GGUF, for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

Json = dict[str, Any]


def write_gguf(source: Path, target: Path, weights: str) -> None:
    """Converts the model in the folder `source`. `weights` is float16, bfloat16 or Q8_0."""
    config = json.loads((source / "config.json").read_bytes())
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())

    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, tokenizer, config)

    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if "q_proj" in name:
            tensor = _interleave_halves(tensor, config["num_attention_heads"])
        elif "k_proj" in name:
            tensor = _interleave_halves(tensor, config["num_key_value_heads"])
        gguf_name = gguf_names.get_name(name, (".weight",))
        assert gguf_name, f"{name} is not one of Llama's tensors"
        _add_tensor(writer, gguf_name, tensor, weights)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Json, config: Json) -> None:
    token_ids = tokenizer["model"]["vocab"]
    tokens = sorted(token_ids, key=token_ids.get)
    special_ids = {token["id"] for token in tokenizer["added_tokens"]}
    token_types = [
        gguf.TokenType.CONTROL if index in special_ids else gguf.TokenType.NORMAL
        for index in range(len(tokens))
    ]
    merges = [_merge_text(merge) for merge in tokenizer["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _merge_text(merge: str | list[str]) -> str:
    """A tokenizer file holds a merge either as "a b" or as a pair, and GGUF wants the first."""
    if isinstance(merge, str):
        return merge
    return " ".join(merge)


def _interleave_halves(matrix: torch.Tensor, heads: int) -> torch.Tensor:
    """Reorders each head's rows, since GGUF rotates neighbours and HuggingFace the two halves."""
    halves = matrix.view(heads, 2, -1, matrix.shape[1])
    return halves.transpose(1, 2).reshape(matrix.shape)


def _add_tensor(writer: gguf.GGUFWriter, name: str, tensor: torch.Tensor, weights: str) -> None:
    if tensor.ndim == 1:  # a norm's scales
        writer.add_tensor(name, tensor.float().numpy())
    elif weights == "bfloat16":
        raw = tensor.bfloat16().view(torch.uint8).numpy()
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    elif weights == "Q8_0":
        raw = gguf.quants.quantize(tensor.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    else:
        writer.add_tensor(name, tensor.half().numpy())
