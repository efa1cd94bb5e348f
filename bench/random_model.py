"""Checkpoints with random weights, for benchmarks that need no network."""

from typing import Any

import tokenizers
import torch
import transformers

QWEN3_06B = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "vocab_size": 151_936,
}
TOY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 1000,
}


def save_model(folder: str, shape: dict[str, Any]) -> None:
    """Saves a Qwen3 of this shape in bfloat16, with a tokenizer that spells token 7 as "t7"."""
    config = transformers.Qwen3Config(
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        **shape,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)

    vocabulary = {f"t{index}": index for index in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
