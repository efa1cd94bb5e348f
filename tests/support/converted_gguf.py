"""Tiny models as llama.cpp's own converter writes them. Run this to write the files again:

    python tests/support/converted_gguf.py LLAMA_CPP_SOURCE [FAMILY ...]

The converter knows only published vocabularies and configs, so it is told that the tiny vocabulary
is Qwen's, and it gets each config under the names that published ones have.
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import tiny_families

FOLDER = Path(__file__).with_name("converted")
FAMILIES = [
    *("gemma4_edge", "lfm2", "lfm2_moe", "lfm3", "granite4_h", "granite4_h_moe"),
    *("nemotron_h", "nemotron_h_latent", "nemotron_h_dense", "qwen4_exp"),
]
_CONVERT = """
import json, runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
import conversion
from conversion.base import ModelBase, TextModel
ModelBase.load_hparams = staticmethod(lambda at, *_, **__: json.load(open(at / "config.json")))
TextModel.get_vocab_base_pre = lambda *_: "qwen2"
find = conversion.get_model_class
conversion.get_model_class = lambda *given, **named: type(
    "Tiny",
    (model := find(*given, **named),),
    {"model_arch": model.model_arch, "set_vocab": TextModel._set_vocab_gpt2},
)
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""
_PUBLISHED_KINDS = {
    "granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"},
    "qwen4_exp_text": {"indexed_attention": "full_attention"},
}
_NEMOTRON_LETTERS = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}


@torch.no_grad()
def _with_two_values(model):
    """A matrix whose weights differ only in their signs takes little room once it is compressed."""
    for weights in tiny_families.randomize(model).parameters():
        if weights.dim() > 1:
            weights.copy_(weights.sign() * weights.std().log2().round().exp2())
    return model


def save_source(name, folder):
    return tiny_families.save(name, folder, init=_with_two_values)


def unpack(name, path):
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.gguf.xz").read_bytes()))
    return path


def _as_published(path):
    whole = json.loads(path.read_text())
    config = whole.get("text_config", whole)
    if kinds := _PUBLISHED_KINDS.get(config["model_type"]):
        config["layer_types"] = [kinds.get(kind, kind) for kind in config["layer_types"]]
    if blocks := config.pop("layers_block_type", None):
        config["hybrid_override_pattern"] = "".join(map(_NEMOTRON_LETTERS.get, blocks))
        config["num_hidden_layers"] = len(blocks)
        if "moe" not in blocks:
            del config["num_experts_per_tok"]
    if config["model_type"] == "qwen4_exp_text":
        config["rope_parameters"].setdefault("mrope_section", [11, 11, 10])
    path.write_text(json.dumps(whole))
    return config


def convert(llama_cpp, folder, target, kind="f32"):
    """It rewrites the folder's config."""
    config = _as_published(folder / "config.json")
    flags = ["--outfile", target, "--outtype", kind, "--model-name", "tiny"]
    if config["model_type"].startswith("qwen"):
        flags.append("--no-mtp")
    subprocess.run([sys.executable, "-c", _CONVERT, llama_cpp, folder, *flags], check=True)
    return target


if __name__ == "__main__":
    for name in sys.argv[2:] or FAMILIES:
        with tempfile.TemporaryDirectory() as root:
            source = save_source(name, Path(root, "tiny"))
            written = convert(sys.argv[1], source, Path(root, "model.gguf"))
            (FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress(written.read_bytes()))
