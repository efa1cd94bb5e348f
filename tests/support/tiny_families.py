"""Tiny random checkpoints of the families that are not Llama-like, laid out as real ones are."""

import json
import math
import zlib
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

MEDIA_TOKENS = {
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "audio_token": "<|AUDIO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}<|vision_bos|><|IMAGE|><|vision_eos|>"
    "{% elif p.type == 'video' %}<|vision_bos|><|VIDEO|><|vision_eos|>"
    "{% elif p.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def make_tokenizer():
    """One token for each byte, and ten special ones."""
    names = [
        *sorted(ByteLevel.alphabet()),
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        *MEDIA_TOKENS.values(),
    ]
    vocabulary = {name: i for i, name in enumerate(names)}
    tok = tf.Qwen2Tokenizer(
        vocab=vocabulary, merges=[], eos_token="<|im_end|>", extra_special_tokens=MEDIA_TOKENS
    )
    tok.add_tokens(["<|im_start|>"], special_tokens=True)
    tok.chat_template = CHAT_TEMPLATE
    return tok


HIDDEN, WINDOW = 64, 8
LONGROPE_CONTEXT = 48


def make_config(family, tok):
    ids = {
        "vocab_size": len(tok),
        "bos_token_id": None,
        "eos_token_id": tok.eos_token_id,
        "pad_token_id": tok.pad_token_id,
    }
    mha = dict(
        ids,
        hidden_size=HIDDEN,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=2048,
        tie_word_embeddings=False,
    )
    gqa = dict(mha, num_key_value_heads=2)
    wide = dict(gqa, head_dim=32)  # heads * head_dim != hidden_size, as in the real ones
    moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    mixed = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    hybrid = dict(
        wide,
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=8,
    )
    hybrid_moe = dict(hybrid, **moe, shared_expert_intermediate_size=32)

    def rope(**extra):  # a small theta, so that every frequency turns within a short prompt
        return {"rope_parameters": dict(rope_type="default", rope_theta=100.0, **extra)}

    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
    }
    ear = {
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 64,
        "d_model": 32,
        "output_dim": HIDDEN,
    }
    vision_ids = {
        "image_token_id": tok.image_token_id,
        "video_token_id": tok.video_token_id,
        "vision_start_token_id": tok.vision_bos_token_id,
        "vision_end_token_id": tok.vision_eos_token_id,
    }
    omni_ids = dict(
        vision_ids,
        audio_token_id=tok.audio_token_id,
        audio_start_token_id=tok.audio_bos_token_id,
        audio_end_token_id=tok.audio_eos_token_id,
    )

    def qwen35(cls, text):
        text = dict(
            text, **rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
        )
        return cls(
            text_config=text, vision_config=dict(tower, num_position_embeddings=16), **vision_ids
        )

    def qwen4(cls, text):
        # With fewer heads, groups would tie at a score of 0, and transformers takes any of them.
        indexer = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 24}
        indexer |= {"indexer_budget": 12, "indexer_compress_ratio": 4}
        return qwen35(cls, text | indexer | {"hc_count": 3, "hc_lowrank": 32})

    ngrams = {"ple_layer_ids": [3], "ple_embed_dim": 128, "heads_per_ngram": 2}
    ngrams |= {"ngram_vocab_size_base": 500, "split_ngram_parts": 4}
    lfm = dict(gqa, num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"])
    mamba = {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
    mamba |= {"mamba_n_heads": 4, "mamba_d_state": 24, "position_embedding_type": "nope"}

    def nemotron(**extra):
        """It is NVIDIA-Nemotron-3-Nano-30B-A3B's config, with smaller sizes."""
        real = json.loads((Path(__file__).parent / "nemotron_3_nano.json").read_text())
        sizes = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
        sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        sizes |= {"moe_shared_expert_intermediate_size": 64}
        return tf.NemotronHConfig(**real | wide | sizes | extra)

    def gemma4(**extra):
        sizes = dict(wide, **mixed, global_head_dim=48, hidden_size_per_layer_input=0)
        return tf.Gemma4TextConfig(**sizes | extra)

    def deepseek(**extra):
        sizes = {"kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
        routing = {"n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5}
        return tf.DeepseekV3Config(
            **mha | sizes | routing | extra,
            num_key_value_heads=4,
            v_head_dim=12,
            moe_intermediate_size=32,
            first_k_dense_replace=1,
        )

    # An eps this large shows whether it is scaled with the residual stream.
    granite = dict(
        gqa,
        embedding_multiplier=1.3,
        residual_multiplier=0.6,
        attention_multiplier=0.2,
        logits_scaling=0.8,
        rms_norm_eps=0.1,
    )
    granite_moe = dict(granite, intermediate_size=32, num_local_experts=5, num_experts_per_tok=2)

    def granite4(**extra):
        sizes = {"shared_intermediate_size": 96, "layer_types": ["attention"] * 2}
        return tf.GraniteMoeHybridConfig(**granite_moe | sizes | extra)

    def mistral3(**text):
        return tf.Mistral3Config(
            text_config=wide | text,
            vision_config={"hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
            | {"num_hidden_layers": 1, "num_attention_heads": 1, "model_type": "pixtral"},
            image_token_index=tok.image_token_id,
            tie_word_embeddings=False,
        )

    glm = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
    }
    longrope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
    }
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
    return {
        "qwen3_moe": lambda: tf.Qwen3MoeConfig(**wide, **moe, norm_topk_prob=True),
        "qwen3_moe_sparse": lambda: tf.Qwen3MoeConfig(**wide, **moe, decoder_sparse_step=2),
        "mixtral": lambda: tf.MixtralConfig(**gqa, num_local_experts=5, sliding_window=WINDOW),
        "gemma3_with_vision": lambda: tf.Gemma3Config(
            text_config=dict(wide, **mixed, tie_word_embeddings=True),
            vision_config={"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        ),
        "gemma4": lambda: tf.Gemma4Config(
            text_config=gemma4(
                enable_moe_block=True,
                num_experts=4,
                top_k_experts=2,
                moe_intermediate_size=24,
                attention_k_eq_v=True,
                num_global_key_value_heads=1,
                final_logit_softcapping=5.0,
                tie_word_embeddings=True,
            ),
        ),
        "gemma4_dense": gemma4,
        "gemma4_edge": lambda: gemma4(
            hidden_size_per_layer_input=8,
            vocab_size_per_layer_input=len(tok),
            num_hidden_layers=4,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            layer_types=mixed["layer_types"] * 2,
        ),
        "gemma2": lambda: tf.Gemma2Config(
            **wide,
            **mixed,
            query_pre_attn_scalar=24,
            attn_logit_softcapping=3.0,
            final_logit_softcapping=5.0,
        ),
        "gemma3": lambda: tf.Gemma3TextConfig(**wide, **mixed, query_pre_attn_scalar=24),
        "gemma4_unified": lambda: tf.Gemma4UnifiedConfig(
            text_config=dict(wide, **mixed, global_head_dim=48, tie_word_embeddings=True)
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
            | {"final_logit_softcapping": 5.0},
            vision_config={"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
            audio_config={"audio_embed_dim": 8},
        ),
        "phi3": lambda: tf.Phi3Config(**gqa, sliding_window=WINDOW),
        "phi4_mini": lambda: tf.Phi3Config(
            **gqa, original_max_position_embeddings=LONGROPE_CONTEXT, rope_parameters=longrope
        ),
        "glm4_moe": lambda: tf.Glm4MoeConfig(
            **wide,
            **glm,
            **rope(partial_rotary_factor=0.5),
            n_group=2,
            attention_bias=True,
            use_qk_norm=True,
        ),
        "glm4_moe_air": lambda: tf.Glm4MoeConfig(
            **gqa, **glm, first_k_dense_replace=0, norm_topk_prob=False
        ),
        "glm4_moe_lite": lambda: tf.Glm4MoeLiteConfig(
            **mha,
            **glm,
            num_key_value_heads=4,
            q_lora_rank=32,
            kv_lora_rank=16,
            qk_nope_head_dim=12,
            qk_rope_head_dim=8,
            v_head_dim=16,
        ),
        "ministral3": lambda: mistral3(
            model_type="ministral3",
            rope_parameters=yarn
            | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0, "factor": 256.0}
            | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3},
        ),
        "mistral_small3": lambda: mistral3(model_type="mistral", sliding_window=None),
        "gpt2": lambda: tf.GPT2Config(
            **ids, n_embd=HIDDEN, n_layer=2, n_head=4, tie_word_embeddings=False
        ),
        "gpt_neox": lambda: tf.GPTNeoXConfig(**mha),
        "olmo2": lambda: tf.Olmo2Config(**gqa, attention_bias=True),
        "olmo3": lambda: tf.Olmo3Config(**gqa, **mixed, rope_scaling=yarn, rope_theta=100.0),
        "starcoder2": lambda: tf.Starcoder2Config(**gqa, sliding_window=WINDOW),
        "granite": lambda: tf.GraniteConfig(**granite, attention_bias=True, mlp_bias=True),
        "granitemoe": lambda: tf.GraniteMoeConfig(**granite_moe),
        "granitemoeshared": lambda: tf.GraniteMoeSharedConfig(
            **granite_moe, shared_intermediate_size=96
        ),
        "granite4": lambda: granite4(
            num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope"
        ),
        "granite4_moe": lambda: granite4(position_embedding_type="nope"),
        "smollm3": lambda: tf.SmolLM3Config(**gqa, no_rope_layer_interval=2),
        "smollm3_windowed": lambda: tf.SmolLM3Config(
            **gqa,
            no_rope_layers=[0, 1],
            use_sliding_window=True,
            sliding_window=WINDOW,
            attention_bias=True,
            mlp_bias=True,
        ),
        "cohere": lambda: tf.CohereConfig(**gqa),
        "bloom": lambda: tf.BloomConfig(
            **ids, hidden_size=HIDDEN, n_layer=2, n_head=4, max_position_embeddings=99
        ),
        "jamba": lambda: tf.JambaConfig(
            **gqa, attn_layer_period=2, attn_layer_offset=1, num_experts=2, use_mamba_kernels=False
        ),
        "lfm2": lambda: tf.Lfm2Config(**lfm, block_multiple_of=32),
        "lfm2_moe": lambda: tf.Lfm2MoeConfig(
            **lfm | {"tie_word_embeddings": True}, **moe, num_dense_layers=1
        ),
        "lfm2_biased": lambda: tf.Lfm2MoeConfig(
            **lfm,
            **moe,
            num_dense_layers=0,
            conv_bias=True,
            use_expert_bias=False,
            routed_scaling_factor=1.5,
            norm_topk_prob=False,
        ),
        "lfm3": lambda: tf.Lfm3Config(
            **dict(wide, num_hidden_layers=4),
            sliding_window=WINDOW,
            layer_types=["conv", *mixed["layer_types"], "conv"],
        ),
        "granite4_h": lambda: granite4(
            **mamba, num_local_experts=0, num_experts_per_tok=0, mamba_n_groups=1
        ),
        "granite4_h_moe": lambda: granite4(**mamba, mamba_n_groups=2, mamba_proj_bias=True),
        "nemotron_h": lambda: nemotron(hybrid_override_pattern="ME*EM"),
        "nemotron_h_latent": lambda: nemotron(hybrid_override_pattern="*EM", moe_latent_size=32),
        "nemotron_h_dense": lambda: nemotron(hybrid_override_pattern="M-*-", mlp_bias=True),
        "qwen4": lambda: qwen4(tf.Qwen4Config, hybrid),
        "qwen4_moe": lambda: qwen4(tf.Qwen4MoeConfig, hybrid_moe),
        "qwen4_exp": lambda: qwen4(
            tf.Qwen4ExpConfig, hybrid_moe | ngrams | {"output_gate_type": "sigmoid"}
        ),
        "qwen2_moe": lambda: tf.Qwen2MoeConfig(
            **gqa, **moe, **mixed, use_sliding_window=True, shared_expert_intermediate_size=32
        ),
        "gpt_oss": lambda: tf.GptOssConfig(
            **dict(wide, max_position_embeddings=131072),
            **mixed,
            swiglu_limit=1.5,
            num_local_experts=4,
            num_experts_per_tok=2,
        ),
        "deepseek_v3": lambda: deepseek(q_lora_rank=32, n_group=2, topk_group=1),
        "deepseek_v3_lite": lambda: deepseek(
            q_lora_rank=None,
            n_group=1,
            topk_group=1,
            n_shared_experts=2,
            rope_interleave=False,
            attention_bias=True,
            rope_parameters=yarn | {"rope_theta": 100.0, "mscale": 0.7, "mscale_all_dim": 1.0},
        ),
        "qwen3_next": lambda: tf.Qwen3NextConfig(**hybrid_moe, **rope(partial_rotary_factor=0.25)),
        "qwen3_5": lambda: qwen35(tf.Qwen3_5Config, hybrid),
        "qwen3_5_moe": lambda: qwen35(tf.Qwen3_5MoeConfig, hybrid_moe),
        "qwen2_5_omni": lambda: tf.Qwen2_5OmniThinkerConfig(
            text_config=dict(gqa, **rope(mrope_section=[2, 3, 3])),
            audio_config=ear,
            vision_config=dict(tower, fullatt_block_indexes=[1], window_size=56),
            **omni_ids,
        ),
        "qwen3_omni": lambda: tf.Qwen3OmniMoeThinkerConfig(
            text_config=dict(wide, **moe, **rope(mrope_section=[6, 5, 5], mrope_interleaved=True))
            | {"num_hidden_layers": 3},
            audio_config=dict(ear, downsample_hidden_size=8, n_window_infer=200),
            vision_config=dict(tower, num_position_embeddings=16, deepstack_visual_indexes=[0, 1]),
            position_id_per_seconds=13,
            **omni_ids,
        ),
    }[family]()


OMNI = ["qwen2_5_omni", "qwen3_omni"]
VISION = ["qwen3_5", "qwen3_5_moe", *OMNI]
HYBRID = ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
DEEPSEEK_LIKE = ["deepseek_v3", "glm4_moe", "glm4_moe_lite"]
MTP = [*DEEPSEEK_LIKE, *HYBRID]
WINDOWED = ["mixtral", "gemma2", "gemma3", "gemma4", "gemma4_unified", "gpt_oss", "phi3", "olmo3"]
GRANITE = ["granite", "granitemoe", "granite4"]
NATIVE = ["qwen3_moe", *MTP, *WINDOWED, *OMNI, *GRANITE, "smollm3", "olmo2", "ministral3"]
# These mix attention with other recurrent layers, or share its keys.
RECENT = ["gemma4_edge", "lfm2_moe", "lfm3", "granite4_h", "nemotron_h", "qwen4", "qwen4_exp"]
NATIVE += RECENT
VARIANTS = ["qwen3_moe_sparse", "deepseek_v3_lite", "gemma3_with_vision", "gemma4_dense"]
VARIANTS += ["granitemoeshared", "granite4_moe", "smollm3_windowed", "phi4_mini"]
VARIANTS += ["glm4_moe_air", "mistral_small3"]
VARIANTS += [
    "lfm2",
    "lfm2_biased",
    "granite4_h_moe",
    "nemotron_h_latent",
    "nemotron_h_dense",
    "qwen4_moe",
]
ADAPTED = ["gpt2", "gpt_neox", "starcoder2", "cohere"]


@torch.no_grad()
def randomize(model, gain=1.0):
    """Give every layer unit-scale output, and every parameter a value that matters.

    Each tensor is seeded by its name, so the result does not depend on transformers' own init.
    """
    for name, p in model.state_dict().items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        kind = type(module).__name__
        noise = torch.randn(
            p.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        if not p.is_floating_point():
            continue
        if leaf == "A_log":  # the default forgets the recurrent state within a token or two
            p.copy_(torch.linspace(0.02, 0.2, p.numel()).log().view_as(p))
        elif leaf == "dt_bias":
            p.copy_(0.3 * noise - 1)
        elif leaf in ("layer_scalar", "scale", "per_expert_scale"):
            p.copy_((8 if leaf == "scale" else 1) * (1 + 0.2 * noise))
        elif leaf in ("sinks", "D"):
            p.copy_(noise + 1)
        elif "bias" in leaf:
            p.copy_(0.1 * noise)
        elif (
            "Norm" in kind
        ):  # transformers starts these at 1, or at 0 where it computes (1 + weight)
            p.copy_(p.mean().round() + 0.2 * noise)
        elif isinstance(module, torch.nn.Embedding):
            p.copy_(noise / float(getattr(module, "embed_scale", 1.0)))
        elif kind in ("Conv1D", "GptOssExperts"):  # stored as [..., in, out]
            p.copy_(gain * noise / math.sqrt(p.shape[-2]))
        else:
            fan_in = p[0].numel() if kind.startswith("Conv") else p.shape[-1]
            stem = (
                2.5 if "audio_tower.conv" in name else 1
            )  # or the audio drowns in the position embedding
            p.copy_(gain * stem * noise / math.sqrt(fan_in))
    return model


def build(family, tok, init=randomize):
    config = make_config(family, tok)
    return init(_auto_class(config).from_config(config)).eval()


def _auto_class(config):
    if hasattr(config, "vision_config"):
        return tf.AutoModelForImageTextToText
    return tf.AutoModelForCausalLM


def mtp_weights(family, saved, layers):
    """An MTP head under the real checkpoints' key names; `save_pretrained` never writes one.

    A purely random head would have all its drafts rejected. This one passes the token embedding
    through a copy of the last layer, so it agrees with the model some of the time.
    """
    gen = torch.Generator().manual_seed(0)
    last = f"layers.{layers - 1}."
    block = {k.split(last)[1]: v.clone() for k, v in saved.items() if last in k}
    proj = torch.cat(
        [2 * torch.eye(HIDDEN), 0.3 * torch.randn(HIDDEN, HIDDEN, generator=gen) / HIDDEN**0.5],
        dim=1,
    )
    final = next(v for k, v in saved.items() if k.endswith("model.norm.weight")).clone()
    enorm, hnorm = (
        final.mean().round() + 0.1 * torch.randn(HIDDEN, generator=gen) for _ in range(2)
    )
    if family in DEEPSEEK_LIKE:
        block |= {
            "enorm.weight": enorm,
            "hnorm.weight": hnorm,
            "eh_proj.weight": proj,
            "shared_head.norm.weight": final,
            "shared_head.head.weight": saved["lm_head.weight"].clone(),
            "embed_tokens.weight": saved["model.embed_tokens.weight"].clone(),
        }
        return {f"model.layers.{layers}.{k}": v for k, v in block.items()}
    return {f"mtp.layers.0.{k}": v for k, v in block.items()} | {
        "mtp.pre_fc_norm_embedding.weight": enorm,
        "mtp.pre_fc_norm_hidden.weight": hnorm,
        "mtp.fc.weight": proj,
        "mtp.norm.weight": final,
    }


def save_processor(family, out):
    """Written as plain JSON, because building the video processor object needs torchvision."""
    patch = 14 if family == "qwen2_5_omni" else 16
    pixels = {
        "patch_size": patch,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": (2 * patch) ** 2 * 4, "longest_edge": (2 * patch) ** 2 * 64},
    }
    config = {
        "processor_class": {
            "qwen2_5_omni": "Qwen2_5OmniProcessor",
            "qwen3_omni": "Qwen3OmniMoeProcessor",
        }.get(family, "Qwen3VLProcessor"),
        "image_processor": dict(pixels, image_processor_type="Qwen2VLImageProcessor"),
        "video_processor": dict(
            pixels, video_processor_type=f"Qwen{2 if family in OMNI else 3}VLVideoProcessor"
        ),
    }
    if family in OMNI:
        config["feature_extractor"] = tf.WhisperFeatureExtractor(
            feature_size=128, return_attention_mask=True
        ).to_dict()
    (out / "processor_config.json").write_text(json.dumps(config, indent=1))


def save(family, out, dtype=torch.float32, init=randomize):
    tok = make_tokenizer()
    model = build(family, tok, init).to(dtype)
    model.generation_config.eos_token_id = tok.eos_token_id
    model.generation_config.pad_token_id = tok.pad_token_id
    model.save_pretrained(out)
    tok.save_pretrained(out)
    weights = load_file(out / "model.safetensors")
    if family in MTP:
        weights |= mtp_weights(family, weights, model.config.get_text_config().num_hidden_layers)
    if family in OMNI:  # real checkpoints wrap the thinker in a thinker + talker model
        weights = {"thinker." + k.removeprefix("thinker."): v for k, v in weights.items()}
        whole = tf.Qwen2_5OmniConfig if family == "qwen2_5_omni" else tf.Qwen3OmniMoeConfig
        name = whole.__name__.replace("Config", "ForConditionalGeneration")
        whole(
            thinker_config=model.config.to_dict(), enable_audio_output=False, architectures=[name]
        ).save_pretrained(out)
    save_file(
        {
            k: v.to(dtype if v.is_floating_point() else v.dtype, copy=True)
            for k, v in weights.items()
        },
        out / "model.safetensors",
        metadata={"format": "pt"},
    )
    if family in VISION:
        save_processor(family, out)
    return out


def load(path, **kwargs):
    """Loads the model that generates text, which in an Omni checkpoint is the thinker."""
    config = tf.AutoConfig.from_pretrained(path)
    if hasattr(config, "thinker_config"):
        return tf.AutoModelForImageTextToText.from_pretrained(
            path, config=config.thinker_config, **kwargs
        )
    return _auto_class(config).from_pretrained(path, **kwargs)
