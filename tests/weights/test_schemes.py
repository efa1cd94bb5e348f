"""Quantised safetensors, against the weights that other packages write or decode."""

import functools
import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny_families
import tiny_schemes
from helpers import greedy, random_prompts, reply
from microengine import Engine, InvalidInputError, ModelLoadError
from microengine.models.find import find_files
from microengine_kernels.blocks import BlockWeight
from tiny_checkpoints import edit_json
from tiny_schemes import AWQ, as_awq, rewrite

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "head_dim": 48}
PRESETS = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
PRESETS += ["NVFP4A16", "MXFP4A16", "MXFP8A16"]
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def compressed(tiny, tmp_path_factory):
    def compress(preset):
        sizes = SIZES if preset == "FP8_BLOCK" else SIZES | {"head_dim": 64}  # 48 cuts blocks short
        source = tiny("llama", torch.bfloat16, **sizes)
        return tiny_schemes.compress(source, tmp_path_factory.mktemp("ct") / preset, preset)

    return functools.cache(compress)


def logprobs(model, **options):
    engine = Engine(model, dtype="float32", **options)
    (result,) = engine.generate(random_prompts([30]), greedy(1, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])


def assert_holds(folder, expected, tmp_path, rtol=0.0):
    """Checks a checkpoint's weights, and that it runs as a dense one with the same values does."""
    source = find_files(str(folder)).open_weights()
    decoded = {}
    for name, weight in expected.items():
        stored = source.read(name, weight.shape)
        assert isinstance(stored, BlockWeight) == name.endswith(("proj.weight", "linear.weight")), (
            name
        )
        decoded[name] = stored.dequantize() if isinstance(stored, BlockWeight) else stored
        torch.testing.assert_close(decoded[name].to(weight.dtype), weight, atol=0, rtol=rtol)
    dense = rewrite(folder, tmp_path / "dense", lambda _: decoded, None)
    torch.testing.assert_close(logprobs(folder), logprobs(dense), atol=3e-3, rtol=0)


def renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("preset", PRESETS)
def test_what_compressed_tensors_writes(compressed, tmp_path, preset):
    """It decodes to bfloat16, and rounds NVFP4's scales on the way."""
    folder = compressed(preset)
    rtol = 2**-7 if preset == "NVFP4A16" else 0
    assert_holds(folder, tiny_schemes.decode(folder), tmp_path, rtol)


@pytest.mark.parametrize(
    ("preset", "config"),
    [
        ("FP8_BLOCK", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("FP8", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("FP8", {"quant_algo": "FP8", "producer": {"name": "modelopt"}}),
    ],
)
def test_the_other_dialects_of_fp8(compressed, tmp_path, preset, config):
    def change(tensors):
        if preset == "FP8":
            return {name: each.squeeze() for name, each in tensors.items()}
        return renamed(tensors, "weight_scale", "weight_scale_inv")

    folder = rewrite(compressed(preset), tmp_path / "m", change, config)
    assert_holds(folder, tiny_schemes.decode(compressed(preset)), tmp_path)


def test_modelopts_nvfp4_with_its_own_config_file(compressed, tmp_path):
    def change(tensors):
        tensors = {
            name: 1 / each[0] if "global" in name else each for name, each in tensors.items()
        }
        return renamed(renamed(tensors, "_packed", ""), "global_scale", "scale_2")

    folder = rewrite(compressed("NVFP4A16"), tmp_path / "m", change, None)
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    torch.testing.assert_close(
        logprobs(folder), logprobs(compressed("NVFP4A16")), atol=1e-3, rtol=0
    )


def test_awq_as_compressed_tensors_reads_it(tiny, tmp_path):
    folder = rewrite(tiny(), tmp_path / "m", as_awq, AWQ)
    tensors = AutoAWQConverter(group_size=32).process(load_file(folder / "model.safetensors"))
    expected = load_file(tiny() / "model.safetensors")
    for name in [name for name in expected if name.endswith("proj.weight")]:
        scales = tensors[f"{name}_scale"].float()
        codes = unpack_from_int32(tensors[f"{name}_packed"], 4, expected[name].shape)
        zeros = unpack_from_int32(tensors[f"{name}_zero_point"], 4, scales.shape, packed_dim=0)
        expected[name] = (codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
    assert_holds(folder, expected, tmp_path)


@pytest.mark.parametrize(
    ("bits", "group", "sym", "version"),
    [(4, 32, False, 1), (4, 16, False, 2), (4, 64, True, 1), (8, -1, False, 1), (8, 32, True, 2)],
)
def test_gptq(tiny, tmp_path, bits, group, sym, version):
    """The symmetric files store zeros of the second version, whichever they declare."""
    torch.manual_seed(0)
    expected = load_file(tiny() / "model.safetensors")
    middle = 2 ** (bits - 1)

    def change(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            outputs, inputs = tensors.pop(name).shape
            groups = torch.arange(inputs) // (inputs if group < 0 else group)
            codes = torch.randint(-middle, middle, (inputs, outputs), dtype=torch.int8)
            zeros = torch.randint(1 - middle, middle, (groups[-1] + 1, outputs)) * (not sym)
            scales = ((torch.rand(zeros.shape) + 0.5) / middle / inputs**0.5).half()
            expected[name] = ((codes - zeros[groups]) * scales[groups].float()).T
            stored_zeros = zeros - (version == 1 and not sym) * 1
            layer = name.removesuffix("weight")
            tensors[layer + "qweight"] = pack_to_int32(codes, bits, packed_dim=0)
            tensors[layer + "qzeros"] = pack_to_int32(stored_zeros.to(torch.int8), bits)
            tensors[layer + "scales"] = scales
            tensors[layer + "g_idx"] = groups.int()
        return tensors

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    config |= {"desc_act": group < 0, "checkpoint_format": ["gptq", "gptq_v2"][version - 1]}
    folder = rewrite(tiny(), tmp_path / "m", change, config)
    assert_holds(folder, expected, tmp_path)

    packing = ["auto_round:auto_gptq", "auto_round"][version - 1]
    config = {"quant_method": "auto-round", "bits": bits, "group_size": group, "sym": sym}
    again = rewrite(folder, tmp_path / "again", dict, config | {"packing_format": packing})
    assert torch.equal(logprobs(again), logprobs(folder))


def test_autoround_packed_as_awq(tiny, tmp_path):
    folder = rewrite(tiny(), tmp_path / "m", as_awq, AWQ)
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
    again = rewrite(
        folder, tmp_path / "again", dict, config | {"packing_format": "auto_round:auto_awq"}
    )
    assert torch.equal(logprobs(again), logprobs(folder))


def test_sparse_weights_whose_zeros_are_stored(compressed, tmp_path):
    folder = compressed("W4A16")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["sparsity_config"] = {"format": "dense", "sparsity_structure": "2:4"}
    assert torch.equal(logprobs(rewrite(folder, tmp_path / "m", dict, config)), logprobs(folder))


def test_gpt_oss_in_mxfp4_as_transformers_decodes_it(family, tmp_path):
    torch.manual_seed(0)
    decoded = load_file(family("gpt_oss") / "model.safetensors")

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return tensors

    folder = rewrite(family("gpt_oss"), tmp_path / "m", change, {"quant_method": "mxfp4"})
    expected = logprobs(rewrite(folder, tmp_path / "dense", lambda _: decoded, None))
    torch.testing.assert_close(
        logprobs(folder, cpu_kernels="reference"), expected, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(logprobs(folder), expected, atol=3e-3, rtol=0)


def as_block_fp8(tensors, decoded, pattern="proj"):
    for name in [name for name in tensors if pattern in name and tensors[name].dim() == 2]:
        if "visual" in name and pattern == "proj":
            continue
        rows, columns = tensors[name].shape
        scales = 2.0 ** torch.randint(-8, -4, (-(-rows // 32), -(-columns // 32)))
        spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
        tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        decoded[name] = tensors[name].float() * spread
    return tensors


@pytest.mark.parametrize(
    "name", ["deepseek_v3", "qwen3_next", "qwen3_5_moe", "glm4_moe", "glm4_moe_lite"]
)
def test_experts_latents_hybrids_and_mtp_heads_in_block_fp8(family, tmp_path, name):
    torch.manual_seed(0)
    decoded = load_file(family(name) / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder = rewrite(family(name), tmp_path / "m", lambda each: as_block_fp8(each, decoded), config)
    dense = rewrite(folder, tmp_path / "dense", lambda _: decoded, None)
    torch.testing.assert_close(
        logprobs(folder, speculation="mtp"), logprobs(dense), atol=1e-4, rtol=0
    )
    assert (Engine(folder).internals.chats.media is not None) == (name == "qwen3_5_moe")


@pytest.mark.grid
@pytest.mark.parametrize("name", tiny_families.RECENT)
def test_the_recent_families_in_block_fp8(family, tmp_path, name):
    def change(tensors):
        tables = {key: each for key, each in tensors.items() if "embed" in key}
        return (
            as_block_fp8({key: tensors[key] for key in tensors.keys() - tables}, decoded) | tables
        )

    decoded = load_file(family(name) / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder = rewrite(family(name), tmp_path / "m", change, config)
    dense = rewrite(folder, tmp_path / "dense", lambda _: decoded, None)
    torch.testing.assert_close(logprobs(folder), logprobs(dense), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "preset"),
    [("phi3", "W4A16_ASYM"), ("granite4", "W8A8"), ("smollm3", "MXFP4A16"), ("olmo3", "FP8")],
)
def test_other_families_and_their_fused_projections(family, tmp_path, name, preset):
    source = family(name, torch.bfloat16)
    folder = tiny_schemes.compress(source, tmp_path / "m", preset, group_size=32)
    assert_holds(folder, tiny_schemes.decode(folder), tmp_path)


@pytest.mark.parametrize("name", ["ministral3", "gemma4_unified"])
def test_a_wrapped_decoder_in_fp8_with_a_scale_for_each_matrix(family, tmp_path, name):
    decoded = load_file(family(name) / "model.safetensors")

    def change(tensors):
        for key in [key for key in tensors if "language_model" in key and "_proj." in key]:
            tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = torch.tensor(1 / 64)
            tensors[key.replace("weight", "activation_scale")] = torch.tensor(0.1)
            decoded[key] = tensors[key].float() / 64
        return tensors

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folder = rewrite(family(name), tmp_path / "m", change, config)
    dense = rewrite(folder, tmp_path / "dense", lambda _: decoded, None)
    torch.testing.assert_close(logprobs(folder), logprobs(dense), atol=1e-4, rtol=0)
    assert not torch.equal(logprobs(dense), logprobs(family(name)))


def test_granites_stacks_of_experts_in_fp8(family, tmp_path):
    decoded = load_file(family("granitemoe") / "model.safetensors")

    def change(tensors, dims=(2,)):
        for name in [name for name in tensors if name.endswith("_linear.weight")]:
            scales = tensors[name].abs().amax(dims, keepdim=True) / 448
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scales
            decoded[name] = tensors[name].float() * scales
        return tensors

    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    folder = rewrite(family("granitemoe"), tmp_path / "m", change, config)
    dense = rewrite(folder, tmp_path / "dense", lambda _: decoded, None)
    torch.testing.assert_close(logprobs(folder), logprobs(dense), atol=1e-4, rtol=0)

    by_expert = functools.partial(change, dims=(1, 2))
    with pytest.raises(ModelLoadError, match=r"weight_scale .* must have a scale for each row"):
        Engine(rewrite(family("granitemoe"), tmp_path / "coarse", by_expert, config))


def test_a_quantised_encoder_is_not_run_as_if_it_were_dense(family, tmp_path, caplog):
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    change = functools.partial(as_block_fp8, decoded={}, pattern="linear_fc1")
    Engine(rewrite(family("qwen3_5"), tmp_path / "m", change, config))
    assert "will take only text" in caplog.text and "linear_fc1.weight" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes, which is not supported"),
        ({"group_size": 64, "bits": 4}, "quantised by an unnamed method"),
        (AWQ | {"version": "gemv"}, "AWQ with version='gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with bits=3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*up": {"bits": 2}}}, "GPTQ with bits=2"),
        ({"quant_method": "gptq", "group_size": 32, "desc_act": True}, "GPTQ with desc_act=True"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"a": 1}},
            "a transform_config",
        ),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        (AWQ | {"group_size": 128}, r"q_proj.scales .* \[2, 64\], which fits no group size"),
    ],
)
def test_schemes_that_are_refused(tiny, tmp_path, config, cause):
    with pytest.raises(ModelLoadError, match=cause):
        Engine(rewrite(tiny(), tmp_path / "m", as_awq, config))


@pytest.mark.parametrize(
    ("part", "tensor", "cause"),
    [
        ("qzeros", None, f"no tensor {UP}.qzeros"),
        ("qweight", torch.zeros(64, 8, dtype=torch.int32), rf"{UP}.qweight .* implies \[64, 16\]"),
        ("scales", torch.zeros(2, 128, dtype=torch.int8), f"{UP}.scales .* has type I8"),
        ("pre_quant_scale", torch.ones(64), f"{UP}.pre_quant_scale .* not supported"),
    ],
)
def test_tensors_that_are_refused_before_any_matrix_is_read(
    tiny, tmp_path, monkeypatch, part, tensor, cause
):
    def change(tensors):
        tensors = as_awq(tensors) | {f"{UP}.{part}": tensor}
        return {name: each for name, each in tensors.items() if each is not None}

    monkeypatch.delattr("microengine.weights.loader.Loader.vocabulary_parallel")
    with pytest.raises(ModelLoadError, match=cause):
        Engine(rewrite(tiny(), tmp_path / "m", change, AWQ))


def test_a_scheme_needs_the_native_layers_and_is_not_rounded_again(tiny, tmp_path):
    folder = rewrite(tiny(), tmp_path / "m", as_awq, AWQ)
    with pytest.raises(InvalidInputError, match="a second time: it is stored as AWQ"):
        Engine(folder, quantization="int8")
    with Engine(tiny(), draft_model=str(folder), num_speculative_tokens=2) as engine:
        assert reply(engine, "abc", greedy(9)) == reply(Engine(tiny()), "abc", greedy(9))
    edit_json(folder / "config.json", hidden_act="gelu")
    with pytest.raises(ModelLoadError, match="needs our layers, and its hidden_act is 'gelu'"):
        Engine(folder)
