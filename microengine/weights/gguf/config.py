"""Works out a model's config.json from a GGUF file's metadata.

Where the file is silent, the value is the one that llama.cpp assumes.
"""

from collections.abc import Callable, Mapping

from ..files import Json
from .header import Tensors
from .metadata import MOST_COUNT, MOST_POSITIONS, MOST_WIDTH, Metadata
from .rope import read_factors, read_rope
from .source import ROPE_DIVISORS

_RMS_EPS = ".attention.layer_norm_rms_epsilon"
_EPS = ".attention.layer_norm_epsilon"  # which is all that some files of Nemotron-H have
# Each of these would change the answer in a way that no layer here knows.
_UNSUPPORTED_KEYS = (".pooling_type", "adapter.type", "prism.hadamard.version")
# So would these, except in the architecture that is named.
_KEYS_OF_ONE_ARCHITECTURE = {
    ".attention.temperature_scale": "mistral3",
    ".rope.scaling.yarn_log_multiplier": "mistral3",
    ".rope.scaling.attn_factor": "phi3",
}


# Takes the file, its tensors and the config that all have in common, and returns what to change.
ConfigReader = Callable[[Metadata, Tensors, Json], Json]
# By `general.architecture`: the `model_type`, unless the reader gives another, and the reader.
Architectures = Mapping[str, tuple[str, ConfigReader | None]]


def check_architecture(file: Metadata, architectures: Architectures) -> None:
    if file.architecture not in architectures:
        problem = f"is {file.architecture[:80]!r} (supported: {', '.join(architectures)})"
        raise file.fault("general.architecture", problem)
    for key in (*_UNSUPPORTED_KEYS, *_KEYS_OF_ONE_ARCHITECTURE):
        if key in file and _KEYS_OF_ONE_ARCHITECTURE.get(key) != file.architecture:
            raise file.fault(key, "asks for a feature that is not supported")
    if not file.flag(".attention.causal", True):
        raise file.fault(".attention.causal", "is false, so the model does not generate text")


def read_config(file: Metadata, tensors: Tensors, architectures: Architectures) -> Json:
    check_architecture(file, architectures)
    model_type, read_own = architectures[file.architecture]
    config = _common(file, tensors) | {"model_type": model_type}
    if read_own:
        config |= read_own(file, tensors, config)
    if ROPE_DIVISORS in tensors:
        num_pairs = _head_dim(file) // 2
        config["rope_divisors"] = read_factors(file, tensors, ROPE_DIVISORS, num_pairs)
    return config


def _common(file: Metadata, tensors: Tensors) -> Json:
    num_blocks = file.integer(".block_count", MOST_COUNT)
    num_blocks -= file.integer(".nextn_predict_layers", num_blocks - 1, default=0, least=0)
    heads = file.integer(".attention.head_count", MOST_COUNT)
    config = {
        "num_hidden_layers": num_blocks,
        "vocab_size": len(file.texts("tokenizer.ggml.tokens")),
        "hidden_size": file.integer(".embedding_length", MOST_WIDTH),
        "max_position_embeddings": file.integer(".context_length", MOST_POSITIONS),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": _head_dim(file),
        "rms_norm_eps": file.real(_RMS_EPS if _RMS_EPS in file or _EPS not in file else _EPS),
        "rope_parameters": read_rope(file, _head_dim(file)),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    # A block that has no attention, or no MLP, has 0 for it.
    if ".attention.head_count_kv" in file:
        kv_heads = file.for_each_block(".attention.head_count_kv", num_blocks, MOST_COUNT)
        config["num_key_value_heads"] = next(filter(None, kv_heads), 0)
    if ".feed_forward_length" in file:
        widths = file.for_each_block(".feed_forward_length", num_blocks, MOST_WIDTH)
        config["intermediate_size"] = next(filter(None, widths), 0)
    return config


def _head_dim(file: Metadata) -> int:
    width = file.integer(".embedding_length", MOST_WIDTH)
    heads = file.integer(".attention.head_count", MOST_COUNT)
    return file.integer(".attention.key_length", MOST_COUNT, default=width // heads)
