"""A dense model, a mixture and a hybrid that each read as many bytes for a token."""

from typing import Any

Shape = dict[str, Any]

DENSE: Shape = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 8192,  # small, so that the layers decide the speed
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
MIXTURE: Shape = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 384,
}
HYBRID: Shape = DENSE | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 4,
    "intermediate_size": 1696,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
