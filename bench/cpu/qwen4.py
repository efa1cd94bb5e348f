"""Measures what Qwen4's long contexts cost in time, and its n-gram table in memory, on Linux."""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from bench.cpu.layers import start
from bench.cpu.repeats import PLAIN, step_seconds
from bench.support.layer_shapes import QWEN4_MOE
from bench.support.random_model import Shape, config_of, save_without_weights
from microengine import Engine
from microengine.bench.throughput import tokens_per_second
from microengine.bench.workloads import WORKLOADS

# transformers' default config, with one period of its layers and a small vocabulary.
PERIOD: Shape = {
    "model_type": "qwen4_text",
    "num_hidden_layers": 4,
    "vocab_size": 8192,
    "tie_word_embeddings": True,
}
WITH_TABLE = QWEN4_MOE | {"num_hidden_layers": 4, "ple_layer_ids": [2], "eos_token_id": 0}
SHARD_BYTES = 1 << 28
NUM_SHARDS = 16  # one for each head


def depth(repeats: int) -> None:
    engine = start(PERIOD)
    tokens = torch.randint(PERIOD["vocab_size"], [32_000]).tolist()
    ratios = [
        step_seconds(engine, tokens, PLAIN) / step_seconds(engine, tokens[:2000], PLAIN)
        for _ in range(repeats)
    ]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"a step at 32,000 tokens takes {statistics.median(ratios):.2f} of one at 2,000 ({spread})"
    )


def save_with_table(folder: Path) -> int:
    """Returns the bytes of all the other weights."""
    shape = WITH_TABLE | {"ngram_vocab_size_base": 100}
    save_without_weights(str(folder), shape)
    (folder / "model.safetensors").unlink()
    tensors = transformers.AutoModelForCausalLM.from_config(config_of(shape)).state_dict()
    del tensors["lm_head.weight"]
    name = "model.layers.1.ple.ple_embedding"
    width = tensors.pop(f"{name}.ngram_embedding.weight").shape[1]
    shard = torch.randn(SHARD_BYTES // 2 // width, width).bfloat16()
    tensors[f"{name}.ngram_heads_vocab_sizes"] = torch.full([NUM_SHARDS], len(shard) - 1)
    tensors[f"{name}.ngram_heads_offsets"] = torch.arange(NUM_SHARDS) * len(shard)

    files = {"others.safetensors": tensors}
    for index in range(NUM_SHARDS):
        files[f"{index}.safetensors"] = {f"{name}.ngram_embedding.shard_{index}.weight": shard}
    for file, own in files.items():
        save_file(own, folder / file)
    index_file = {"weight_map": {each: file for file, own in files.items() for each in own}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index_file))
    return sum(tensor.nbytes for tensor in tensors.values())


def table(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        other_bytes = save_with_table(Path(folder))
        with Engine(folder, device="cpu", speculation="off") as engine:
            for repeat in range(repeats):
                for workload in ("prefill", "single"):
                    tokens_per_second(engine, WORKLOADS[workload], repeat)
            (private,) = re.findall(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
    beyond = (int(private) * 1024 - other_bytes) / 1e6
    print(f"with a table of 4 GiB, private memory is {beyond:.0f} MB beyond the other weights")


def main() -> None:
    cases = {"table": table, "depth": depth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments.repeats)


if __name__ == "__main__":
    main()
