"""Writes the shapes of `bench.cpu.layers` as Q4_K_M files, with llama.cpp's own tools."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from bench.support.layer_shapes import SHAPES
from bench.support.random_model import config_of
from microengine.config import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the folder of llama.cpp's source")
    parser.add_argument("quantize", help="the path of llama-quantize")
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
    convert = importlib.import_module("converted_gguf").convert

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)  # llama.cpp needs merges
    for name in arguments.shapes:
        shape = {
            key: len(tokenizer) if "vocab_size" in key else value
            for key, value in SHAPES[name].items()
        }
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModelForCausalLM.from_config(config_of(shape)).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            dense = convert(arguments.source, Path(folder), Path(folder, "dense.gguf"), "bf16")
            target = arguments.folder / f"{name}-Q4_K_M.gguf"
            subprocess.run([arguments.quantize, dense, target, "Q4_K_M"], check=True)


if __name__ == "__main__":
    main()
