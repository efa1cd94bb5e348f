"""Writes tiny checkpoints as GGUF with the `gguf` package, laid out as llama.cpp lays them out."""

import re
import zlib

import gguf
import numpy
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Type = gguf.GGMLQuantizationType
Arch = gguf.MODEL_ARCH

ARCHITECTURES = {
    "llama": Arch.LLAMA,
    "mistral": Arch.LLAMA,
    "mixtral": Arch.LLAMA,
    "qwen2": Arch.QWEN2,
    "qwen3": Arch.QWEN3,
    "qwen3_moe": Arch.QWEN3MOE,
    "qwen3_5_text": Arch.QWEN35,
    "qwen3_5_moe_text": Arch.QWEN35MOE,
    "gemma2": Arch.GEMMA2,
    "gemma3_text": Arch.GEMMA3,
    "gemma4_text": Arch.GEMMA4,
    "gpt_oss": Arch.GPT_OSS,
    "gemma4_unified_text": Arch.GEMMA4,
    "granite": Arch.GRANITE,
    "granitemoe": Arch.GRANITE_MOE,
    "granitemoeshared": Arch.GRANITE_MOE,
    "granitemoehybrid": Arch.GRANITE,  # with no experts
    "smollm3": Arch.SMOLLM3,
    "phi3": Arch.PHI3,
    "olmo2": Arch.OLMO2,
    "olmo3": Arch.OLMO2,
    "glm4_moe": Arch.GLM4_MOE,
    "glm4_moe_lite": Arch.DEEPSEEK2,
    "ministral3": Arch.MISTRAL3,
}
PERMUTED = (Arch.LLAMA, Arch.MISTRAL3, Arch.SMOLLM3, Arch.GRANITE, Arch.GRANITE_MOE)
FAST_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
# Where the float16 scales are in a block of each type that the package cannot quantise to.
SCALE_PLACES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q3_K": [108], "IQ4_XS": [0]}
SCALE_PLACES |= {"Q2_K": [80, 82], "IQ4_NL": [0], "IQ2_XS": [0], "IQ3_S": [0]}
MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def quantize(weights, kind, seed=0):
    """Returns blocks for these weights or, for a K type, random ones of about their size."""
    if kind not in SCALE_PLACES:
        return gguf.quantize(weights, Type[kind])
    block, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    rng = numpy.random.default_rng(seed)
    blocks = rng.integers(0, 256, (weights.size // block, size), dtype=numpy.uint8)

    def set_scales(scales):
        for index, place in enumerate(SCALE_PLACES[kind]):
            # The second scale is that of the minimums, which should cancel the mean code.
            factor = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}[kind] if index else 1
            blocks[:, place : place + 2] = (scales * factor).astype("<f2").view(numpy.uint8)

    scales = rng.uniform(0.5, 1, (len(blocks), 1))
    set_scales(scales)
    set_scales(scales * weights.std() / gguf.dequantize(blocks, Type[kind]).std())
    return blocks.reshape(*weights.shape[:-1], -1)


def write(folder, path, kinds=("F32",), decoded=False, edit=None, **options):
    """The matrices take the types in `kinds` by turns. With `decoded`, they are then widened.

    `edit` may change the keys and the tensors before they are written.
    """
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    tensors = _tensors(folder, config)
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    keys = {f"{architecture}.{key}": value for key, value in _keys(config, tensors).items()}
    keys |= _vocabulary(transformers.AutoTokenizer.from_pretrained(folder))
    if edit:
        edit(keys, tensors)

    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture), **options)
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for index, (name, tensor) in enumerate(tensors.items()):
        weights = tensor.float().contiguous().numpy()
        kind = kinds[index % len(kinds)]
        stays = tensor.dim() == 1 or re.search("bias|gate_inp|conv1d", name)
        if stays or weights.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            kind = "F32"
        stored = quantize(weights, kind, seed=zlib.crc32(name.encode()))
        if decoded:
            writer.add_tensor(name, gguf.dequantize(stored, Type[kind]))
        else:
            writer.add_tensor(name, stored, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _vocabulary(tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if id in added else 1 for id in range(len(tokens))],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _keys(config, tensors):
    fields = config.to_dict()
    names = {
        "block_count": ["num_hidden_layers"],
        "context_length": ["max_position_embeddings"],
        "embedding_length": ["hidden_size"],
        "feed_forward_length": ["intermediate_size"],
        "attention.head_count": ["num_attention_heads"],
        "attention.head_count_kv": ["num_key_value_heads"],
        "attention.key_length": ["head_dim"],
        "attention.layer_norm_rms_epsilon": ["rms_norm_eps"],
        "attention.sliding_window": ["sliding_window"],
        "attn_logit_softcapping": ["attn_logit_softcapping"],
        "final_logit_softcapping": ["final_logit_softcapping"],
        "expert_count": ["num_experts", "num_local_experts", "n_routed_experts"],
        "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
        "expert_feed_forward_length": ["intermediate_size", "moe_intermediate_size"],
        "expert_shared_feed_forward_length": [
            "shared_expert_intermediate_size",
            "shared_intermediate_size",
        ],
        "expert_shared_count": ["n_shared_experts"],
        "expert_group_count": ["n_group"],
        "expert_group_used_count": ["topk_group"],
        "expert_weights_norm": ["norm_topk_prob"],
        "expert_weights_scale": ["routed_scaling_factor"],
        "leading_dense_block_count": ["first_k_dense_replace"],
        "attention.q_lora_rank": ["q_lora_rank"],
        "attention.kv_lora_rank": ["kv_lora_rank"],
        "attention.value_length_mla": ["v_head_dim"],
        "attention.rope_pattern": ["no_rope_layers"],
        "attention.scale": ["attention_multiplier"],
        "embedding_scale": ["embedding_multiplier"],
        "residual_scale": ["residual_multiplier"],
        "logit_scale": ["logits_scaling"],
        "ssm.conv_kernel": ["linear_conv_kernel_dim"],
        "ssm.state_size": ["linear_key_head_dim"],
        "ssm.group_count": ["linear_num_key_heads"],
        "ssm.time_step_rank": ["linear_num_value_heads"],
    }
    keys = {key: fields[name] for key in names for name in names[key] if fields.get(name)}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = plain / scaled
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
        for length in ("short", "long"):
            tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"])
    if config.model_type in ("phi3", "glm4_moe"):
        head_dim = fields.get("head_dim") or config.hidden_size // config.num_attention_heads
        keys["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if config.model_type == "ministral3":
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if config.model_type == "granitemoehybrid":
        keys["feed_forward_length"] = config.shared_intermediate_size
    if config.model_type.startswith("glm"):
        keys["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID.value
    if config.model_type == "glm4_moe_lite":
        keys["leading_dense_block_count"] = config.mlp_layer_types.count("dense")
        keys["attention.head_count_kv"] = 1
        keys["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
        keys["attention.key_length_mla"] = config.qk_head_dim
        keys["rope.dimension_count"] = config.qk_rope_head_dim
    if any(".nextn." in name for name in tensors):
        keys["block_count"] += 1
        keys["nextn_predict_layers"] = 1
    if config.model_type.startswith(("gemma", "olmo3")):
        kinds = config.layer_types
        keys["attention.sliding_window_pattern"] = [kind != "full_attention" for kind in kinds]
    if config.model_type.startswith("gemma4"):
        blocks = list(config.per_layer_config)
        keys["attention.head_count_kv"] = [block.num_key_value_heads for block in blocks]
        keys["attention.key_length_swa"] = blocks[0].head_dim
        keys["attention.key_length"] = blocks[-1].head_dim
        pairs = torch.arange(blocks[-1].head_dim // 2)
        turning = pairs < len(pairs) * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = torch.where(turning, 1.0, 1e30)
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
        keys["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    return keys


def _tensors(folder, config):
    count = config.num_hidden_layers
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], count + 1)
    # The package lists an MTP head's tensors for GLM-4.5, and not for GLM-4.7-Flash's architecture.
    of_mtp = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, count + 1)
    stored = _split(_stacked(load_file(folder / "model.safetensors"), config), config)
    tensors = {"output.weight": stored.pop("lm_head.weight")} if "lm_head.weight" in stored else {}
    for name, tensor in stored.items():
        if re.search("visual|vision|audio|projector", name):
            continue
        name = name.replace("language_model.", "").replace("mtp.layers.0", f"model.layers.{count}")
        tensor = _converted(name, tensor.float(), config)
        if name.startswith("mtp."):
            tensors[f"blk.{count}.nextn.{MTP_NAMES[name.split('.')[1]]}.weight"] = tensor
            continue
        name = re.sub(r"(sinks|layer_scalar|experts.\w+_proj)$", r"\1.weight", name)
        name = name.replace("e_score_correction_bias", "e_score_correction.bias")
        name = name.replace("dt_bias", "dt_proj.bias")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        name = name.replace("router.scale", "router.proj.scale")
        stored_name = names.get_name(name, (".weight", ".bias", ".scale"))
        stored_name = stored_name or of_mtp.get_name(name, (".weight",))
        assert stored_name, name
        tensors[stored_name] = tensor
    return tensors


def _stacked(tensors, config):
    """Returns the tensors with each layer's experts in stacks of `[outputs, inputs]` matrices."""
    result = {}
    for name, tensor in tensors.items():
        if ".experts.0." in name:
            count = getattr(config, "num_experts", None) or config.num_local_experts
            experts = [tensors[name.replace("experts.0", f"experts.{i}")] for i in range(count)]
            name = re.sub(r"model\.(.+)\.block_sparse_moe", r"\1.feed_forward", name)
            result[name.replace("experts.0", "experts")] = torch.stack(experts)
        elif config.model_type == "gpt_oss" and ".experts." in name:
            name = name.replace("_bias", ".bias")
            tensor = tensor.mT if tensor.dim() == 3 else tensor
            if "gate_up" in name:
                result[name.replace("gate_up", "gate")] = tensor[:, 0::2]
                result[name.replace("gate_up", "up")] = tensor[:, 1::2]
            else:
                result[name] = tensor
        elif not re.search(r"\.experts\.\d", name):
            result[name] = tensor
    return result


def _split(tensors, config):
    """Returns the tensors with those of Granite and of latent attention cut as a file has them."""
    shared = "mlp.shared_experts" if getattr(config, "num_local_experts", 0) else "mlp"
    result = {}
    for name, tensor in tensors.items():
        if "put_linear" in name:
            name = name.replace("block_sparse_moe", "mlp.experts").replace("shared_mlp", shared)
        if "input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), tensor.chunk(2, dim=-2), strict=True):
                result[name.replace("input_linear", part)] = half
        elif "kv_b_proj" in name:
            heads = tensor.unflatten(0, (config.num_attention_heads, -1))
            result[name.replace("kv_b", "k_b")] = heads[:, : config.qk_nope_head_dim].mT
            result[name.replace("kv_b", "v_b")] = heads[:, config.qk_nope_head_dim :]
        else:
            result[name.replace("output_linear", "down_proj")] = tensor
    return result


def _converted(name, tensor, config):
    def swapped(rows, *sizes):
        return (
            rows.unflatten(0, sizes)
            .transpose(-1 - rows.dim(), -rows.dim())
            .flatten(0, len(sizes) - 1)
        )

    if ARCHITECTURES[config.model_type] in PERMUTED and re.search("[qk]_proj", name):
        head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        return swapped(tensor, -1, 2, head_dim // 2)
    if "linear_attn" not in name:
        has_offset = config.model_type.startswith(("gemma2", "gemma3", "qwen3_5"))
        return tensor + 1 if has_offset and "norm" in name else tensor

    def tiled(rows):
        heads = rows.unflatten(0, (config.linear_num_key_heads, -1, len(rows) // value_heads))
        return heads.transpose(0, 1).flatten(0, 2)

    value_heads = config.linear_num_value_heads
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    if "qkv" in name or "conv1d" in name:
        return torch.cat([tensor[:keys], tiled(tensor[keys:])]).flatten(1)
    if "out_proj" in name:
        return tiled(tensor.T).T
    if "norm" in name:
        return tensor
    return tiled(-tensor.exp() if "A_log" in name else tensor)
