"""Writes a Llama checkpoint with a byte-level BPE tokenizer (SmolLM2) as GGUF, for llama.cpp."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file


def write_gguf(source: Path, target: Path, weights: str) -> None:
    """`weights` is float16, bfloat16 or Q8_0."""
    config = json.loads((source / "config.json").read_bytes())
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(target, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocab = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["id"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(vocab)
    out.add_token_types(
        [
            gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL
            for i in range(len(vocab))
        ]
    )
    out.add_token_merges(
        [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in tokenizer["model"]["merges"]
        ]
    )
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(source / "model.safetensors").items():
        if rotated := heads if "q_proj" in name else kv_heads if "k_proj" in name else 0:
            # GGUF rotates neighbouring pairs, HuggingFace the two halves of a head.
            weight = (
                weight.view(rotated, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
            )
        stored = names.get_name(name, (".weight",))
        if weight.ndim == 1:
            out.add_tensor(stored, weight.float().numpy())
        elif weights == "bfloat16":
            out.add_tensor(
                stored,
                weight.bfloat16().view(torch.uint8).numpy(),
                raw_dtype=gguf.GGMLQuantizationType.BF16,
            )
        elif weights == "Q8_0":
            kind = gguf.GGMLQuantizationType.Q8_0
            out.add_tensor(
                stored, gguf.quants.quantize(weight.float().numpy(), kind), raw_dtype=kind
            )
        else:
            out.add_tensor(stored, weight.half().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
