"""The families that run on transformers' modules, against transformers' own generation."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import adapter_cases
import tiny_families
from adapter_cases import PARAMS, PROMPTS, assert_is_greedy, run
from helpers import INSTRUCTION_SETS, greedy, is_idle, replies, reply
from microengine import Engine, ModelLoadError
from microengine.models.checkpoint import open_checkpoint
from microengine.models.hf import adapter
from microengine.models.hf.mtp import load_mtp
from microengine.models.hf.pretrained import load_pretrained
from microengine_kernels import CpuKernels
from microengine_kernels.delta_rule import delta_rule
from tiny_checkpoints import edit_json

HYBRID = ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
MTP = [*HYBRID, "deepseek_v3"]
FAMILIES = [
    "gpt2",
    "gpt_neox",
    "phi3",
    "gemma2",
    "gemma3",
    "olmo2",
    "qwen3_moe",
    *MTP,
    *tiny_families.OMNI,
]


@pytest.mark.parametrize(
    ("name", "speculation"),
    [(name, "ngram") for name in [*FAMILIES, "granite", "cohere"]]
    + [(name, "mtp") for name in MTP],
)
def test_with_chunks_preemption_a_warm_cache_and_drafts(family, name, speculation):
    (cold, warm), stats = run(family(name), speculation)
    model = tiny_families.load(family(name), attn_implementation="eager")
    for prompt, *outputs in zip(PROMPTS, cold, warm, strict=True):
        for output in outputs:
            assert_is_greedy(model, output, input_ids=torch.tensor([prompt]))
    assert (
        stats["preemptions"]
        and stats["draft_tokens"]
        and stats["free_blocks"] == stats["total_blocks"]
    )
    assert bool(stats["cached_tokens"]) == (name not in HYBRID)
    assert speculation != "mtp" or 0 < stats["accepted_tokens"] < stats["draft_tokens"]


def test_every_family_on_a_second_device(family):
    cases = [
        (family(name), "mtp" if name in MTP else "media" if "omni" in name else "ngram")
        for name in FAMILIES
    ]

    def simulate(share):
        command = [
            sys.executable,
            adapter_cases.__file__,
            *(word for case in share for word in case),
        ]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[:4000]
        return zip(share, map(json.loads, process.stdout.splitlines()), strict=True)

    with ThreadPoolExecutor() as pool:
        results = [
            result for half in pool.map(simulate, [cases[::2], cases[1::2]]) for result in half
        ]
    for case, (tokens, logprobs) in results:
        expected_tokens, expected_logprobs = adapter_cases.tokens_and_logprobs(*case)
        assert tokens == expected_tokens and logprobs == pytest.approx(
            expected_logprobs, abs=1e-3
        ), case


@pytest.mark.parametrize(
    "name", ["gpt2", "gemma3", "deepseek_v3", "qwen3_next", "qwen3_omni", "granite"]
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


def test_real_gpt2():
    prompts, model = (
        ["The capital of France is", "a b a b a b a b"],
        tiny_families.load(open_checkpoint("gpt2", None).folder),
    )
    with Engine(
        "gpt2", dtype="float32", max_num_batched_tokens=6, block_size=4, num_speculative_tokens=3
    ) as engine:
        for _ in range(2):
            for result in engine.generate(prompts, PARAMS):
                assert_is_greedy(
                    model, result.outputs[0], input_ids=torch.tensor([result.prompt_token_ids])
                )
        assert engine.stats()["accepted_tokens"] and engine.stats()["cached_tokens"]
    with Engine("gpt2", num_speculative_tokens=8) as engine:
        assert len(reply(engine, [64] * 1021, greedy(9)).token_ids) == 3


@pytest.mark.parametrize("name", MTP)
def test_mtp_draft_logits_are_transformers(family, name, monkeypatch):
    engine, seen = (
        Engine(family(name), dtype="float32", speculation="mtp", num_speculative_tokens=1),
        [],
    )
    head = engine._core._speculator.drafter._worker
    forward = head.forward
    monkeypatch.setattr(
        head,
        "forward",
        lambda batch: (
            seen.append((int(batch.positions[-1]), forward(batch).clone())) or seen[-1][1]
        ),
    )
    ids = torch.tensor([PROMPTS[0] + reply(engine, PROMPTS[0], greedy(12)).token_ids])
    checkpoint = open_checkpoint(str(family(name)), None)
    model = load_pretrained(checkpoint, torch.float32, attn_implementation="eager")
    hidden, oracle = model.get_decoder()(input_ids=ids)[0], load_mtp(checkpoint, model)
    assert len(seen) > 4
    for last, logits in seen:
        positions = torch.arange(1, last + 2)[None]
        positions = positions.expand(3, 1, -1) if "3_5" in name else positions
        _, expected, _ = oracle(ids[:, 1 : last + 2], hidden[:, : last + 1], None, positions, None)
        torch.testing.assert_close(logits, expected[0], atol=1e-3, rtol=0)


def test_recurrent_state_when_drafts_are_all_right_then_all_wrong_then_some(family):
    expected = reply(
        Engine(family("qwen3_next"), dtype="float32"), PROMPTS[0], greedy(30, logprobs=0)
    )
    engine, right = (
        Engine(family("qwen3_next"), dtype="float32", num_speculative_tokens=4),
        iter([4, 0, 2, 0, 4, 1] * 9),
    )
    drafter, tokens = engine._core._speculator.drafter, PROMPTS[0] + expected.token_ids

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
    assert [e.logprob for e in output.logprobs] == pytest.approx(
        [e.logprob for e in expected.logprobs], abs=1e-4
    )


@pytest.mark.parametrize(
    "kernels", [*INSTRUCTION_SETS, "triton", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_delta_rule_kernels_match_the_reference(request, kernels):
    torch.manual_seed(0)
    inputs, states = torch.rand(12, 2 * 2 * 19 + 4 * 37 + 8) * 0.3, torch.randn(4, 4, 19, 37)
    runs = torch.tensor(
        [[0, 7, 7, 2], [7, 4, 1, 0], [11, 0, 0, 1], [11, 1, 1, 3]], dtype=torch.int32
    )
    expected = delta_rule(inputs, runs, after := states.clone(), 2, 7, None)
    if kernels == "triton":
        request.getfixturevalue("interpreted_triton")
    inputs, runs, states = (
        each.to("cuda" if kernels == "cuda" else "cpu") for each in (inputs, runs, states)
    )
    actual = delta_rule(
        inputs, runs, states, 2, 7, CpuKernels(kernels, 2) if kernels in INSTRUCTION_SETS else None
    )
    torch.testing.assert_close((actual.cpu(), states.cpu()), (expected, after))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_card(family, name):
    on_card, on_cpu = (
        run(family(name), "mtp" if name in MTP else "ngram", device=where)[0][0]
        for where in ("cuda", "cpu")
    )
    assert [output.token_ids for output in on_card] == [output.token_ids for output in on_cpu]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gpt_oss", "sinks"),
        ("bloom", "bloom"),
        ("lfm2", "1 of its 2 layers"),
        ("qwen2_moe", "sliding_window"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(family, name, cause):
    with pytest.raises(ModelLoadError, match=f"{cause}"):
        Engine(family(name))


def test_an_untested_family_must_match_its_plain_forward_pass(family, monkeypatch):
    monkeypatch.setattr(adapter.Adapter, "logits", lambda self, hidden: self._head(hidden))
    with pytest.raises(ModelLoadError, match="off its plain forward pass"):
        Engine(family("granite"))


def test_longrope_is_served_only_within_its_first_context(family, tmp_path):
    folder = shutil.copytree(family("phi3"), tmp_path / "m")
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.5] * 8,
        "long_factor": [9.0] * 8,
    }
    edit_json(
        folder / "config.json",
        rope_parameters=rope | {"original_max_position_embeddings": 32},
        original_max_position_embeddings=32,
    )
    engine, model = (
        Engine(folder, dtype="float32"),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    )
    assert engine.max_model_len == 32
    for prompt, output in zip(PROMPTS, replies(engine, PROMPTS, PARAMS), strict=True):
        assert_is_greedy(model, output, input_ids=torch.tensor([prompt]))


def test_what_cannot_draft(family, tiny):
    for model, options, cause in (
        (tiny(), {"speculation": "mtp"}, "no MTP head"),
        (family("gpt2"), {"speculation": "mtp"}, "needs one of"),
        (family("qwen3_moe"), {"draft_model": family("qwen3_next")}, "recurrent state"),
    ):
        with pytest.raises(ModelLoadError, match=cause):
            Engine(model, **options)
