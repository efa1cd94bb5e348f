"""A small model of each kind of layer, in the proportions of published ones."""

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
GEMMA4_EDGE: Shape = DENSE | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 15,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 3,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "global_head_dim": 256,
    "num_kv_shared_layers": 10,
    "use_double_wide_mlp": True,
    "intermediate_size": 2048,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": DENSE["vocab_size"],
}
LFM2: Shape = DENSE | {
    "model_type": "lfm2",
    "layer_types": ["conv", "conv", "full_attention"] * 4,
    "block_auto_adjust_ff_dim": False,
}
LFM3: Shape = DENSE | {
    "model_type": "lfm3",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE4_H: Shape = DENSE | {
    "model_type": "granitemoehybrid",
    "layer_types": (["mamba"] * 5 + ["attention"]) * 2,
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 3072,
    "mamba_n_heads": 32,
    "mamba_d_state": 128,
}
NEMOTRON_H: Shape = DENSE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*E" * 4,
    "num_hidden_layers": 28,
    "mamba_num_heads": 24,
    "n_groups": 3,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
    "moe_shared_expert_intermediate_size": 1536,
    "tie_word_embeddings": False,
}
_INDEXER: Shape = {
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "hc_lowrank": 160,
}
QWEN4: Shape = HYBRID | _INDEXER | {"model_type": "qwen4_text", "intermediate_size": 6144}
QWEN4_MOE: Shape = (
    HYBRID
    | _INDEXER
    | {
        "model_type": "qwen4_exp_text",
        "num_experts": 64,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
        "output_gate_type": "sigmoid",
    }
)
SHAPES = {
    "mixture": MIXTURE,
    "hybrid": HYBRID,
    "gemma4-edge": GEMMA4_EDGE,
    "lfm2": LFM2,
    "lfm3": LFM3,
    "granite4-h": GRANITE4_H,
    "nemotron-h": NEMOTRON_H,
    "qwen4": QWEN4,
    "qwen4-moe": QWEN4_MOE,
}
