"""Tiny random checkpoints in the on-disk layout of real ones."""

import json
import math
import zlib

import torch
import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def rope(kind, **extra):
    # A small theta, so that every frequency turns within a short prompt.
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **extra}}


FAMILIES = {
    "llama": (tf.LlamaConfig, {}),
    "llama3": (
        tf.LlamaConfig,
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "yarn": (tf.LlamaConfig, rope("yarn", factor=4.0, original_max_position_embeddings=512)),
    "linear_rope": (tf.LlamaConfig, rope("linear", factor=2.0) | {"tie_word_embeddings": True}),
    "odd_sizes": (
        tf.LlamaConfig,
        {
            "hidden_size": 75,
            "intermediate_size": 101,
            "num_attention_heads": 5,
            "num_key_value_heads": 1,
        }
        | {"head_dim": 18, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": (tf.MistralConfig, {"sliding_window": 8}),
    "qwen2": (
        tf.Qwen2Config,
        {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    ),
    "qwen3": (tf.Qwen3Config, {"head_dim": 32}),
}


def make_tokenizer():
    """One token for each byte, and three special ones."""
    names = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = tf.Qwen2Tokenizer(
        vocab={name: i for i, name in enumerate(names)}, merges=[], eos_token="<|im_end|>"
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@torch.no_grad()
def randomize(model):
    """Gives every layer unit-scale output.

    At transformers' own scale a wrong position barely moves the logits.
    """
    for name, parameter in model.named_parameters():
        noise = torch.randn(
            parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        if "bias" in name:
            parameter.copy_(0.1 * noise)
        elif "norm" in name:
            parameter.copy_(1 + 0.2 * noise)
        elif "embed" in name and not model.config.tie_word_embeddings:
            parameter.copy_(noise)
        else:
            parameter.copy_(noise / math.sqrt(parameter.shape[-1]))
    return model


def save(folder, family="llama", dtype=torch.float32, shard_size="1GB", **changes):
    tokenizer = make_tokenizer()
    kind, extra = FAMILIES[family]
    shape = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "max_position_embeddings": 2048,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = randomize(
        tf.AutoModelForCausalLM.from_config(kind(**shape | heads | ids | extra | changes))
    )
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
