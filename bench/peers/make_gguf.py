"""Writes a Q4_K_M file with llama.cpp's own quantiser. It runs in the peers' environment.

The model is a SmolLM2 on the hub, or the mixture or the hybrid of layers.py with random weights.
With `--converter`, it is any model that llama.cpp converts, on the hub or in a folder.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import llama_cpp
import numpy

from bench.peers.to_gguf import finish, write_gguf
from bench.support.layer_shapes import HYBRID, MIXTURE, Shape

RANDOM_MODELS = {"mixture": ("qwen3moe", MIXTURE), "hybrid": ("qwen35", HYBRID)}
K_BLOCK = 256  # a row of another length would fall back on other types

Sizes = dict[str, tuple[int, ...]]


def write_random(architecture: str, shape: Shape, target: Path) -> None:
    shape = shape | {"intermediate_size": round(shape["intermediate_size"] / K_BLOCK) * K_BLOCK}
    writer = gguf.GGUFWriter(target, architecture)
    add_keys(writer, shape)
    width = shape["hidden_size"]
    sizes = {"token_embd.weight": (shape["vocab_size"], width), "output_norm.weight": (width,)}
    for index in range(shape["num_hidden_layers"]):
        sizes |= {f"blk.{index}.{name}": size for name, size in block_sizes(shape, index).items()}

    rng = numpy.random.default_rng(0)
    for name, size in sizes.items():
        if len(size) == 1:
            tensor = numpy.full(size, -1 if name.endswith("ssm_a") else 1, numpy.float32)
        else:
            tensor = 0.02 * rng.standard_normal(size, numpy.float32)
        stays_wide = len(size) == 1 or "gate_inp" in name or "conv1d" in name
        writer.add_tensor(name, tensor if stays_wide else tensor.astype(numpy.float16))
    finish(writer)


def add_keys(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_key_length(shape["head_dim"])
    writer.add_value_length(shape["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    if "num_experts" in shape:
        writer.add_expert_count(shape["num_experts"])
        writer.add_expert_used_count(shape["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(shape["moe_intermediate_size"])
    else:
        writer.add_rope_dimension_count(shape["head_dim"] // 4)
        writer.add_rope_dimension_sections([6, 5, 5, 0])
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(shape["linear_key_head_dim"])
        writer.add_ssm_group_count(shape["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(shape["linear_num_value_heads"])
        writer.add_ssm_inner_size(shape["linear_num_value_heads"] * shape["linear_value_head_dim"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["t", "0", *(f"t{id}" for id in range(shape["vocab_size"] - 2))])
    writer.add_token_merges(["t 0"])


def block_sizes(shape: Shape, index: int) -> Sizes:
    width = shape["hidden_size"]
    if "num_experts" in shape:
        count = shape["num_experts"]
        inner = shape["moe_intermediate_size"]
        return attention_sizes(shape, output_gate=False) | {
            "ffn_norm.weight": (width,),
            "ffn_gate_inp.weight": (count, width),
            "ffn_gate_exps.weight": (count, inner, width),
            "ffn_up_exps.weight": (count, inner, width),
            "ffn_down_exps.weight": (count, width, inner),
        }
    inner = shape["intermediate_size"]
    has_attention = (index + 1) % shape["full_attention_interval"] == 0
    first = attention_sizes(shape, output_gate=True) if has_attention else delta_net_sizes(shape)
    return first | {
        "post_attention_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }


def attention_sizes(shape: Shape, output_gate: bool) -> Sizes:
    width = shape["hidden_size"]
    queries = shape["num_attention_heads"] * shape["head_dim"]
    keys = shape["num_key_value_heads"] * shape["head_dim"]
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (queries * (1 + output_gate), width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_q_norm.weight": (shape["head_dim"],),
        "attn_k_norm.weight": (shape["head_dim"],),
        "attn_output.weight": (width, queries),
    }


def delta_net_sizes(shape: Shape) -> Sizes:
    width = shape["hidden_size"]
    heads = shape["linear_num_value_heads"]
    values = heads * shape["linear_value_head_dim"]
    mixed = 2 * shape["linear_num_key_heads"] * shape["linear_key_head_dim"] + values
    return {
        "attn_norm.weight": (width,),
        "attn_qkv.weight": (mixed, width),
        "attn_gate.weight": (values, width),
        "ssm_conv1d.weight": (mixed, 4),
        "ssm_alpha.weight": (heads, width),
        "ssm_beta.weight": (heads, width),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (shape["linear_value_head_dim"],),
        "ssm_out.weight": (width, values),
    }


def convert(converter: Path, model: str, target: Path) -> None:
    folder = model
    if not Path(model).is_dir():
        wanted = ["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]
        folder = huggingface_hub.snapshot_download(model, allow_patterns=wanted)
    flags = ["--outtype", "bf16", "--outfile", str(target)]
    subprocess.check_call([sys.executable, converter, folder, *flags])


def quantize(source: Path, target: Path, kind: str) -> None:
    """The kind F32 decodes a quantised file."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.allow_requantize = kind == "F32"
    name = "ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{name}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError("llama.cpp could not quantise the model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a hub name, or one of {', '.join(RANDOM_MODELS)}")
    parser.add_argument("target", type=Path)
    parser.add_argument("--type", default="Q4_K_M")
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.target.parent) as scratch:
        wide = Path(scratch, "wide.gguf")
        if arguments.model in RANDOM_MODELS:
            write_random(*RANDOM_MODELS[arguments.model], wide)
        elif arguments.converter:
            convert(arguments.converter, arguments.model, wide)
        else:
            wanted = ["config.json", "tokenizer.json", "model.safetensors"]
            folder = huggingface_hub.snapshot_download(arguments.model, allow_patterns=wanted)
            write_gguf(Path(folder), wide, "bfloat16")
        quantize(wide, arguments.target, arguments.type)


if __name__ == "__main__":
    main()
