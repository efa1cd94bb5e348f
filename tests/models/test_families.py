"""Each family beyond the Llama-like ones, against transformers' own generation."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import family_cases
import tiny_families
from family_cases import PROMPTS, assert_is_greedy, run
from helpers import PLAIN, greedy, is_idle, replies, reply
from microengine import Engine, ModelLoadError
from tiny_checkpoints import edit_json
from tiny_families import ADAPTED, MTP, NATIVE, VARIANTS


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "speculation"),
    [(name, "ngram") for name in [*NATIVE, *VARIANTS, *ADAPTED]] + [(name, "mtp") for name in MTP],
)
def test_with_chunks_preemption_a_warm_cache_and_drafts(family, name, speculation):
    (cold, warm), stats = run(family(name), speculation)
    model = tiny_families.load(family(name), attn_implementation="eager")
    for prompt, *outputs in zip(PROMPTS, cold, warm, strict=True):
        for output in outputs:
            assert_is_greedy(model, output, input_ids=torch.tensor([prompt]))
    assert stats["preemptions"] and stats["draft_tokens"] and stats["cached_tokens"]
    assert stats["free_blocks"] == stats["total_blocks"]
    assert speculation != "mtp" or 0 < stats["accepted_tokens"] < stats["draft_tokens"]


@pytest.mark.grid
@pytest.mark.parametrize("name", [*NATIVE, *VARIANTS])
def test_transformers_own_layout_of_the_weights_gives_the_same_bits(family, tmp_path, name):
    """It stacks the experts that most published checkpoints store one by one."""
    engine = Engine(family(name))
    assert engine.internals.core.runner.model.path == "native"
    if name in tiny_families.OMNI:  # transformers would save the thinker alone
        return
    folder = shutil.copytree(family(name), tmp_path / "m")
    tiny_families.load(folder).save_pretrained(folder, save_original_format=False)
    params = greedy(3, logprobs=1)
    assert reply(Engine(folder), PROMPTS[0], params) == reply(engine, PROMPTS[0], params)


@pytest.mark.slow
def test_every_family_on_a_second_device(family):
    """The device counts hidden waits, and refuses to mix its tensors with the host's."""
    cases = [(family(name), "ngram") for name in ("gpt2", "gemma4", "gpt_oss", "qwen3_next")]
    cases += [(family(name), "ngram") for name in ("granite4_moe", "olmo3", "ministral3")]
    cases += [(family(name), "ngram") for name in ("gemma4_edge", "lfm3", "nemotron_h", "qwen4")]
    cases += [(family(name), "mtp") for name in ("deepseek_v3", "qwen3_5")]
    cases += [(family(name), "media") for name in tiny_families.OMNI]

    def simulate(share):
        words = [word for case in share for word in case]
        command = [sys.executable, family_cases.__file__, *words]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-4000:]
        return zip(share, map(json.loads, process.stdout.splitlines()), strict=True)

    with ThreadPoolExecutor() as pool:
        halves = list(pool.map(simulate, [cases[::2], cases[1::2]]))
    for case, (tokens, logprobs, waits) in [result for half in halves for result in half]:
        expected_tokens, expected_logprobs = family_cases.tokens_and_logprobs(*case)
        assert tokens == expected_tokens, case
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-3), case
        assert waits == 0 or case[0] == family("gpt2"), case


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gemma4",
        "gpt_oss",
        "deepseek_v3",
        "qwen3_5_moe",
        "granite4_moe",
        "olmo3",
        "ministral3",
        "gemma4_edge",
        "lfm3",
        "nemotron_h",
        "qwen4_exp",
    ],
)
def test_the_triton_kernels_give_the_cpus_replies(family, request, name):
    speculation = "mtp" if name in MTP else "ngram"
    options = {"dtype": "float32", "block_size": 4, "num_speculative_tokens": 2}
    params = greedy(4, logprobs=0)
    prompt = [60, 61] * 5 + list(range(9)) * (name == "qwen4_exp")  # past the indexer's budget
    expected = replies(Engine(family(name), **PLAIN, dtype="float32"), [prompt], params)
    request.getfixturevalue("interpreted_engine")
    with Engine(family(name), speculation=speculation, **options) as engine:
        assert engine.internals.core.runner.model.backend.name == "triton"
        (output,) = replies(engine, [prompt], params)
    assert output.token_ids == expected[0].token_ids
    logprobs = [[entry.logprob for entry in each.logprobs] for each in (output, *expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


@pytest.mark.grid
@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "cohere",
        "gemma4",
        "gpt_oss",
        "deepseek_v3",
        "qwen3_next",
        "qwen3_omni",
        "granitemoe",
        "olmo2",
    ],
)
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_sixteen_bit_weights(family, name, kernels):
    params, folder = greedy(1, prompt_logprobs=0), family(name, torch.bfloat16)
    engine = Engine(
        folder,
        cpu_kernels=kernels,
        **{"speculation": "mtp", "num_speculative_tokens": 2} if name in MTP else {},
    )
    ours, exact = (
        each.generate(PROMPTS[0], params)[0].prompt_logprobs[1:]
        for each in (engine, Engine(folder, dtype="float32"))
    )
    assert (
        torch.tensor(
            [abs(a.logprob - b.logprob) for a, b in zip(ours, exact, strict=True)]
        ).median()
        < 0.05
    )
    assert reply(engine, PROMPTS[1], greedy(6)).finish_reason == "length"


def transformers_mtp_head(name, model):
    config = model.config.get_text_config()
    config.num_mtp_layers = 1
    if name in tiny_families.DEEPSEEK_LIKE:
        pattern = rf"model\.layers\.{config.num_hidden_layers}.*"
        model._keys_to_ignore_on_load_unexpected = [pattern]
        config.mtp_mlp_layer_types = ["sparse"]
    else:
        config.mtp_layer_types = ["full_attention"]
    return MtpModel.from_pretrained(model).eval().requires_grad_(False)


@pytest.mark.parametrize("name", MTP)
def test_mtp_draft_logits_are_transformers(family, name, monkeypatch):
    engine, seen = (
        Engine(family(name), dtype="float32", speculation="mtp", num_speculative_tokens=1),
        [],
    )
    head = engine.internals.core.speculator.drafter.sources[-1].runner
    forward = head.forward
    monkeypatch.setattr(
        head,
        "forward",
        lambda batch: (
            seen.append((int(batch.positions[-1]), forward(batch).clone())) or seen[-1][1]
        ),
    )
    ids = torch.tensor([PROMPTS[0] + reply(engine, PROMPTS[0], greedy(12)).token_ids])
    model = AutoModelForCausalLM.from_pretrained(family(name), attn_implementation="eager")
    hidden = model.requires_grad_(False).get_decoder()(input_ids=ids)[0]
    oracle = transformers_mtp_head(name, model)
    assert len(seen) > 4
    for last, logits in seen:
        positions = torch.arange(1, last + 2)[None]
        positions = positions.expand(3, 1, -1) if "3_5" in name else positions
        _, expected, _ = oracle(ids[:, 1 : last + 2], hidden[:, : last + 1], None, positions, None)
        torch.testing.assert_close(logits, expected[0], atol=1e-3, rtol=0)


def test_recurrent_state_when_drafts_are_all_right_then_all_wrong_then_some(family):
    expected = reply(
        Engine(family("qwen3_next"), dtype="float32", **PLAIN), PROMPTS[0], greedy(30, logprobs=0)
    )
    engine, right = (
        Engine(family("qwen3_next"), dtype="float32", num_speculative_tokens=4),
        iter([4, 0, 2, 0, 4, 1] * 9),
    )
    drafter, tokens = engine.internals.core.speculator.drafter, PROMPTS[0] + expected.token_ids

    def draft(orders):
        ((span, count),), wrong_from = orders, next(right)
        return [
            [
                token + (depth >= wrong_from)
                for depth, token in enumerate(tokens[span.length :][:count])
            ]
        ]

    drafter.chances, drafter.draft = lambda request, limit: [1.0] * limit, draft
    output = reply(engine, PROMPTS[0], greedy(30, logprobs=0))
    assert (
        output.token_ids == expected.token_ids
        and engine.stats()["accepted_tokens"] > 10
        and is_idle(engine)
    )
    assert output == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NATIVE, *ADAPTED])
def test_on_a_card(family, name):
    on_card, on_cpu = (
        run(family(name), "mtp" if name in MTP else "ngram", device=where)[0][0]
        for where in ("cuda", "cpu")
    )
    assert [output.token_ids for output in on_card] == [output.token_ids for output in on_cpu]


def test_what_cannot_draft(family, tiny):
    for model, options, cause in (
        (tiny(), {"speculation": "mtp"}, "no MTP head"),
        (family("gpt2"), {"speculation": "mtp"}, "no MTP head"),
        (family("qwen3_moe"), {"draft_model": family("qwen3_next")}, "recurrent state"),
    ):
        with pytest.raises(ModelLoadError, match=cause):
            Engine(model, **options)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok must be at most"),
        ("qwen3_moe", {"moe_intermediate_size": 16}, "experts.0.gate_proj.weight .* has shape"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts is 0"),
        ("deepseek_v3", {"n_group": 3}, "equal groups"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "must be a multiple of linear_num_key_heads"),
    ],
)
def test_a_config_that_disagrees_with_itself_or_its_weights(family, tmp_path, name, changes, cause):
    folder = shutil.copytree(family(name), tmp_path / "m")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelLoadError, match=cause):
        Engine(folder)
