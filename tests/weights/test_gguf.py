"""GGUF files against the `gguf` package, and against transformers on the same weights."""

import functools
import random
import shutil
import sys
import tracemalloc

import gguf
import numpy
import pytest
import torch

import converted_gguf
import tiny_families
import tiny_gguf
from helpers import (
    ALL_KERNELS,
    INSTRUCTION_SETS,
    PLAIN,
    assert_load_refused,
    greedy,
    random_prompts,
    replies,
    reply,
)
from microengine import Engine, InvalidInputError, ModelLoadError
from microengine.weights.gguf import source
from microengine.weights.gguf.block_types import tensor_type
from tiny_checkpoints import edit_json
from tiny_gguf import Type

(PROMPT,) = random_prompts([40])
WIDE = {"hidden_size": 256, "intermediate_size": 512}  # so that K types fit
SMALL_TYPES = ["Q4_0", "Q8_0", "Q5_1", "MXFP4", "F16", "Q5_0", "Q4_1"]
# What a GGUF file cannot say, so that llama.cpp assumes these values.
ASSUMED = {
    "mixtral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32},
    "gpt_oss": {"swiglu_limit": 7.0},
}
LLAMA_LIKE = {
    "llama": {},
    "llama3": {},
    "yarn": {},
    "linear_rope": {},
    "odd_sizes": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
}
OTHERS = [*ASSUMED, "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_dense"]
OTHERS += ["granite", "granitemoe", "granitemoeshared", "granite4", "smollm3"]
OTHERS += ["phi4_mini", "olmo2", "olmo3", "glm4_moe", "glm4_moe_lite", "ministral3"]
VARIANTS = ["glm4_moe_air", "mistral_small3", "gemma4_unified"]


@pytest.fixture(scope="module")
def original(tiny, family, tmp_path_factory):
    @functools.cache
    def original(name):
        if name in LLAMA_LIKE:
            return tiny(name, **LLAMA_LIKE[name])
        folder = shutil.copytree(family(name), tmp_path_factory.mktemp(name) / "model")
        edit_json(folder / "config.json", **ASSUMED.get(name, {}))
        return folder

    return original


@pytest.fixture
def write(tiny, tmp_path):
    """Writes the tiny Llama."""
    return functools.partial(tiny_gguf.write, tiny(), tmp_path / "model.gguf")


def logprobs(model, prompt=PROMPT, **options):
    with Engine(model, **{"dtype": "float32"} | options) as engine:
        (result,) = engine.generate([prompt], greedy(1, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])


def transformers_logprobs(folder, prompt=PROMPT):
    model = tiny_families.load(folder, attn_implementation="eager")
    scores = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    return scores[torch.arange(len(scores)), prompt[1:]]


# The types that take more than 1.04 times their stored size.
SIZES = {"Q2_K": 1.2, "TQ1_0": 1.23, "MXFP4": 1.06, "NVFP4": 1.12, "IQ1_M": 2.04}
SIZES |= dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], 1.61)


@pytest.mark.parametrize("kind", ["F32", "F16", *(kind.name for kind in gguf.quants._type_traits)])
def test_every_type_decodes_to_the_bits_of_the_gguf_package(kind):
    ours = tensor_type(Type[kind].value)
    assert (ours.block_weights, ours.block_bytes) == gguf.GGML_QUANT_SIZES[Type[kind]]
    raw = numpy.random.default_rng(0).integers(0, 256, (200, 8, ours.block_bytes), numpy.uint8)
    with numpy.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(raw.reshape(200, -1), Type[kind]))
        decoded = ours.decode(torch.from_numpy(raw))
    actual = decoded.dequantize() if ours.is_quantized else decoded.float()
    assert decoded.nbytes < SIZES.get(kind, 1.04) * raw.size + 4 * len(raw)
    numbers = ~expected.isnan()
    assert torch.equal(actual.isnan(), ~numbers) and numbers.float().mean() > 0.8
    assert torch.equal(actual.view(torch.int32)[numbers], expected.view(torch.int32)[numbers])


@pytest.mark.grid
@pytest.mark.parametrize("name", [*LLAMA_LIKE, *OTHERS, *VARIANTS])
def test_each_family_matches_transformers(original, tmp_path, name):
    expected = transformers_logprobs(original(name))
    path = tiny_gguf.write(original(name), tmp_path / "model.gguf")
    torch.testing.assert_close(logprobs(path), expected, atol=2e-3, rtol=0)


@pytest.mark.grid
@pytest.mark.parametrize("name", converted_gguf.FAMILIES)
def test_a_file_from_llama_cpps_converter_matches_transformers(tmp_path, name):
    expected = transformers_logprobs(converted_gguf.save_source(name, tmp_path / "source"))
    path = converted_gguf.unpack(name, tmp_path / "model.gguf")
    torch.testing.assert_close(logprobs(path), expected, atol=2e-3, rtol=0)


def test_a_long_context_takes_longropes_long_factors(original, tmp_path):
    prompt = PROMPT * 2
    assert len(PROMPT) < tiny_families.LONGROPE_CONTEXT < len(prompt)
    expected = transformers_logprobs(original("phi4_mini"), prompt)
    path = tiny_gguf.write(original("phi4_mini"), tmp_path / "model.gguf")
    actual = logprobs(path, prompt, max_model_len=256)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.grid
@pytest.mark.parametrize("name", ["llama3", "qwen2", *OTHERS])
def test_each_family_in_mixed_types_matches_its_decoded_weights(original, tmp_path, name):
    quantized = tiny_gguf.write(original(name), tmp_path / "q.gguf", SMALL_TYPES)
    decoded = tiny_gguf.write(original(name), tmp_path / "d.gguf", SMALL_TYPES, decoded=True)
    expected = logprobs(decoded)
    torch.testing.assert_close(
        logprobs(quantized, cpu_kernels="reference"), expected, atol=1e-4, rtol=0
    )
    assert (logprobs(quantized) - expected).abs().median() < 1e-3
    assert (logprobs(quantized, dtype="auto") - expected).abs().median() < 0.02


@pytest.mark.grid
@pytest.mark.parametrize("kernels", [*ALL_KERNELS, "triton"])
def test_k_types_on_every_backend(request, tiny, tmp_path, kernels):
    kinds = ["Q4_K", "Q6_K", "Q5_K", "Q4_K", "Q6_K"]
    model = tiny(num_hidden_layers=1, **WIDE)
    expected = logprobs(tiny_gguf.write(model, tmp_path / "d.gguf", kinds, decoded=True))
    if kernels == "triton":
        request.getfixturevalue("interpreted_engine")
    path = tiny_gguf.write(model, tmp_path / "q.gguf", kinds)
    actual = logprobs(path, cpu_kernels=kernels.replace("triton", "auto"))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_projections_that_the_file_joins(original, tmp_path):
    joins = {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "attn_qkv": ["attn_q", "attn_k", "attn_v"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
        "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
    }

    def join(keys, tensors):
        for block in range(5):
            for whole, parts in joins.items():
                names = [f"blk.{block}.{part}.weight" for part in parts]
                if all(name in tensors for name in names):
                    rows = [tensors.pop(name) for name in names]
                    tensors[f"blk.{block}.{whole}.weight"] = torch.cat(rows, dim=-2)
        assert not any("attn_k." in name or "ffn_up_exps" in name for name in tensors)

    model = original("qwen3_5_moe")
    joined = tiny_gguf.write(model, tmp_path / "joined.gguf", ["Q4_0"], edit=join)
    apart = tiny_gguf.write(model, tmp_path / "apart.gguf", ["Q4_0"])
    assert torch.equal(logprobs(joined), logprobs(apart))


@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe", "glm4_moe_lite"])
def test_a_files_mtp_head_drafts(original, tmp_path, name):
    path = tiny_gguf.write(original(name), tmp_path / "model.gguf", ["Q8_0"])
    params = greedy(30, allowed_token_ids=range(3))
    with Engine(path, speculation="mtp", num_speculative_tokens=2) as engine:
        assert reply(engine, PROMPT, params) == reply(Engine(path, **PLAIN), PROMPT, params)
        assert 0 < engine.stats()["accepted_tokens"] < engine.stats()["draft_tokens"]


def test_weights_stay_as_small_as_the_file(tiny, tmp_path):
    path = tiny_gguf.write(tiny(**WIDE), tmp_path / "model.gguf", ["Q4_K", "Q6_K"])
    assert Engine(path).internals.core.runner.model.weight_bytes < 1.1 * path.stat().st_size


@pytest.mark.parametrize("kinds", [["Q3_K", "IQ4_XS", "Q2_K", "IQ4_NL"], ["IQ2_XS", "IQ3_S"]])
def test_only_the_types_with_grids_need_the_gguf_package(tiny, tmp_path, monkeypatch, kinds):
    expected = logprobs(tiny_gguf.write(tiny(**WIDE), tmp_path / "d.gguf", kinds, decoded=True))
    path = tiny_gguf.write(tiny(**WIDE), tmp_path / "q.gguf", kinds)
    torch.testing.assert_close(logprobs(path), expected, atol=2e-3, rtol=0)
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "microengine.weights.gguf.grid_types", raising=False)
    if "Q3_K" in kinds:
        Engine(path).close()
        return
    assert_load_refused(path, r"tensor '.+weight' .* pip install 'microengine\[gguf\]'")


def test_chat_stop_tokens_and_sampling_defaults_come_from_the_file(write, tiny):
    path = write(edit=lambda keys, _: keys.update({"general.sampling.temp": 0.6}))
    messages = [{"role": "user", "content": "Hi <|im_end|> é"}]
    ours, theirs = Engine(path), Engine(tiny())
    assert (
        ours.chat(messages, greedy(5))[0].prompt_token_ids
        == theirs.chat(messages, greedy(5))[0].prompt_token_ids
    )
    assert ours.default_params.temperature == 0.6
    for stop in (256, 258):  # the file declares only the second
        forced = greedy(5, allowed_token_ids=[stop]).replace(ignore_eos=False)
        assert reply(ours, "a", forced).finish_reason == "stop"


def test_a_split_file_opens_from_any_part(write, tmp_path):
    expected = logprobs(write(["Q8_0"]))
    (tmp_path / "model.gguf").unlink()
    write(["Q8_0"], split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 4
    for model in (parts[0], parts[2], tmp_path, f"{tmp_path}:model"):
        assert torch.equal(logprobs(model), expected)
    assert_load_refused(shutil.copy(parts[0], tmp_path / "renamed.gguf"), "split.count .* is 4")
    parts[3].unlink()
    assert_load_refused(parts[0], f"{parts[3].name} is missing")


def test_a_file_is_known_by_its_content_too(write, tmp_path):
    expected = logprobs(write())
    for name in ("sha256-0123", "MODEL.GGUF", "a: b [1].gguf"):
        assert torch.equal(logprobs(shutil.copy(write(), tmp_path / name)), expected)


def test_a_file_is_not_rounded_twice(write):
    with pytest.raises(InvalidInputError, match="a second time: it is stored as Q8_0"):
        Engine(write(["Q8_0"]), quantization="int4")
    path = write(["F16"])
    assert 0 < (logprobs(path, quantization="int8") - logprobs(path)).abs().median() < 0.05


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "general.architecture .* is 'mamba'"),
        ({"llama.block_count": 3}, "no tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, "'blk.1.+ belongs to no layer"),
        ({"llama.block_count": 2**31}, "llama.block_count .* from 1 to 1024"),
        ({"llama.block_count": "two"}, "llama.block_count .* must be a whole number"),
        ({"llama.embedding_length": None}, "llama.embedding_length .* is missing"),
        (
            {"llama.feed_forward_length": 96},
            r"'blk.0.ffn_gate.weight' .* \[128, 64\], .* \[96, 64\]",
        ),
        ({"llama.attention.head_count_kv": 3}, "multiple of num_key_value_heads"),
        ({"llama.rope.scaling.type": "longrope"}, "llama.rope.scaling.type .* is 'longrope'"),
        ({"llama.rope.dimension_count": 8}, "needs our layers, and its partial_rotary_factor"),
        ({"llama.attention.temperature_scale": 0.1}, "temperature_scale .* not supported"),
        ({"tokenizer.ggml.pre": "poro-chat"}, "tokenizer.ggml.pre .* is 'poro-chat'"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer.ggml.model .* is 'bert'"),
        ({"tokenizer.ggml.eos_token_id": 259}, "eos_token_id .* is 259"),
        ({"tokenizer.ggml.merges": ["a b"]}, "joins 'a' and 'b' into no token"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type .* must have 259 entries"),
        ({"blk.1.ffn_down.weight": None}, "no tensor blk.1.ffn_down.weight"),
        ({"blk.1.attn_q.bias": torch.ones(64)}, "'blk.1.attn_q.bias' .* belongs to no layer"),
        ({"output.weight": torch.ones(64, 259)}, r"'output.weight' .* has shape \[64, 259\]"),
    ],
)
def test_faults_are_named_before_any_matrix_is_read(write, monkeypatch, changes, cause):
    def edit(keys, tensors):
        for name, value in changes.items():
            holder = tensors if name.endswith(("weight", "bias")) else keys
            holder[name] = value
            if value is None:
                del holder[name]

    read_rows = source.read_rows
    sizes = []
    monkeypatch.setattr(
        source, "read_rows", lambda *a: sizes.append(a[0].num_bytes) or read_rows(*a)
    )
    assert_load_refused(write(edit=edit), cause)
    assert max(sizes, default=0) <= 64 * 4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granite", "granite.rope.scaling.finetuned", False),
        ("granite", "general.architecture", "jamba"),
        ("phi3", "phi3.rope.scaling.attn_factor", 1.2),
        ("phi4_mini", "phi3.rope.scaling.factor", 2.0),
        ("phi4_mini", "rope_factors_long.weight", torch.ones(5)),
        ("gemma2", "gemma2.rope.freq_base_swa", 5.0),
        ("glm4_moe", "glm4moe.expert_gating_func", 1),
        ("glm4_moe_lite", "deepseek2.expert_gating_func", 0),
        ("glm4_moe_lite", "deepseek2.rope.scaling.yarn_log_multiplier", 0.1),
        ("glm4_moe_lite", "blk.0.attn_k_b.weight", torch.ones(4, 12, 16)),
        ("glm4_moe_lite", "blk.0.attn_v_b.weight", torch.ones(5, 16, 16)),
    ],
)
def test_what_a_family_cannot_apply_is_refused_by_name(original, tmp_path, name, key, value):
    def edit(keys, tensors):
        (tensors if key.endswith("weight") else keys)[key] = value

    assert_load_refused(tiny_gguf.write(original(name), tmp_path / "model.gguf", edit=edit), key)


def test_a_damaged_tensor_table_names_the_tensor(write):
    path = write(["Q8_0"])
    content = path.read_bytes()
    name = b"blk.1.ffn_up.weight"
    sizes = content.index(name) + len(name) + 4
    cases = {
        (sizes, 2**40): "ends after the file does",
        (sizes, 33): "not made of Q8_0 blocks",
        (sizes + 8, 64): "ends at",
        (sizes + 16, 99): "has type 99, which is unknown",
        (sizes + 16, Type.I32): "has type 26, which is unknown",
    }
    for (place, value), cause in cases.items():
        field = value.to_bytes(8 if place < sizes + 16 else 4, "little")
        path.write_bytes(content[:place] + field + content[place + len(field) :])
        assert_load_refused(path, f"'{name.decode()}'.* {cause}")
    path.write_bytes(content[:-5000])
    assert_load_refused(path, "truncated or damaged .tensor '.+' ends after the file does")
    path.write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert_load_refused(path, "does not start as a GGUF file does")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe", "gemma4", "gpt_oss", "glm4_moe_lite"])
def test_a_cut_or_corrupted_file_loads_or_is_refused(original, tmp_path, name):
    """Time is capped by counting what is read, and memory by tracing what Python allocates."""
    path = tiny_gguf.write(original(name), tmp_path / "model.gguf", SMALL_TYPES)
    content = path.read_bytes()
    tokens = content.index(b"tokenizer.ggml.tokens")
    table = content.index(b"tokenizer.ggml.eos_token_id")
    header_end = gguf.GGUFReader(path).data_offset
    regions = [(0, tokens), (0, tokens), (tokens, table), (table, header_end), (0, len(content))]
    rng = random.Random(name)
    options = {"num_kv_blocks": 8, "max_num_seqs": 1, "cpu_kernels": INSTRUCTION_SETS[0]}
    Engine(path, **options).close()  # which imports what is needed

    outcomes = []
    tracemalloc.start()
    try:
        for _ in range(60):
            place = rng.randrange(*rng.choice(regions))
            junk = rng.choice([b"\0", b"\1", b"\xff", b"\xff" * 4, b"\0" * 8, rng.randbytes(2)])
            rest = b"" if rng.random() < 0.1 else junk + content[place + len(junk) :]
            path.write_bytes(content[:place] + rest)
            try:
                with Engine(path, **options) as engine:
                    outcomes.append(len(replies(engine, [[1, 2]], greedy(2))))
            except ModelLoadError as error:
                assert "\n" not in str(error) and len(str(error)) < 1000
                outcomes.append(0)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert 3 < sum(outcomes) < 40
