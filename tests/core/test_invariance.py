"""Scheduling never changes the answer: tokens and logprobs are compared with ==."""

import random

import pytest
import torch

import tiny_families
from helpers import (
    INSTRUCTION_SETS,
    PLAIN,
    REAL_MODEL,
    greedy,
    is_idle,
    random_prompts,
    replies,
    reply,
)
from microengine import Engine, SamplingParams
from microengine_kernels import cuda
from on_demand import tiny_gguf, tiny_schemes
from schedules import alone, assert_equal_under_every_schedule, mixed_params

# The engine options that choose each set of exact kernels.
ON_A_CARD = {"graphs": {"device": "cuda"}, "eager": {"device": "cuda", "enforce_eager": True}}
EXACT_KERNELS = [
    *(pytest.param({"cpu_kernels": name}, id=name) for name in INSTRUCTION_SETS),
    *(pytest.param(options, id=name, marks=pytest.mark.gpu) for name, options in ON_A_CARD.items()),
]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", EXACT_KERNELS)
@pytest.mark.parametrize(
    ("family", "stored", "dtype"),
    [
        ("odd_sizes", torch.bfloat16, "auto"),
        ("qwen2", torch.bfloat16, "auto"),
        ("qwen3", torch.float16, "auto"),
        ("mistral", torch.float32, "float32"),
    ],
)
def test_budgets_preemption_and_threads(tiny, family, stored, dtype, kernels):
    prompts = random_prompts([240, 5, 1, 17, 30, 16, 300, 33])
    model, fixed = tiny(family, stored), {"dtype": dtype, **kernels}
    assert_equal_under_every_schedule(
        model, prompts, mixed_params(8, 50), 23, lambda _: (1, 2), **fixed
    )


@pytest.mark.slow
@pytest.mark.parametrize("kernels", EXACT_KERNELS)
@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", "deepseek_v3", "gemma4", "gpt_oss", "olmo2", "ministral3"]
)
def test_each_kind_of_layer_on_each_set_of_kernels(family, name, kernels):
    prompts = random_prompts([240, 5, 1, 17, 30, 16, 300, 33])
    model = family(name, torch.bfloat16)
    assert_equal_under_every_schedule(
        model, prompts, mixed_params(8, 50), 23, lambda turn: [1 + turn % 3], **kernels
    )


@pytest.mark.grid
@pytest.mark.parametrize("kernels", EXACT_KERNELS)
@pytest.mark.parametrize("weights", ["K types", "experts", "AWQ", "int4"])
def test_quantised_weights(tiny, family, tmp_path, weights, kernels):
    path = tmp_path / "model.gguf"
    if weights == "K types":
        wide = tiny(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
        model = tiny_gguf.write(wide, path, ["Q4_K", "Q6_K", "Q5_K", "Q4_K"])
    elif weights == "experts":
        model = tiny_gguf.write(family("gpt_oss"), path, ["MXFP4", "Q5_0", "Q8_0", "Q4_1", "Q4_0"])
    elif weights == "AWQ":
        model = tiny_schemes.rewrite(tiny(), tmp_path / "m", tiny_schemes.as_awq, tiny_schemes.AWQ)
    else:
        model = tiny("odd_sizes", torch.bfloat16)
        kernels = kernels | {"quantization": "int4"}
    prompts = random_prompts([240, 5, 1, 17, 30, 16, 300, 33])
    assert_equal_under_every_schedule(
        model, prompts, mixed_params(8, 50), 23, lambda turn: [1 + turn % 3], **kernels
    )


@pytest.mark.grid
@pytest.mark.parametrize("place", [{}, pytest.param(ON_A_CARD["graphs"], marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "speculation"),
    [(name, "ngram") for name in tiny_families.NATIVE]
    + [(name, "mtp") for name in tiny_families.MTP],
)
def test_each_family_with_drafts_cached_or_cold(family, monkeypatch, name, speculation, place):
    """The second turn continues the first. On the CPU, stand-ins for graphs pad some runs."""
    model = family(name, torch.bfloat16)
    first = [prompt * 3 for prompt in random_prompts([20, 1, 7, 11], 6)]
    params = [each.replace(allowed_token_ids=range(3)) for each in mixed_params(4, 30)]
    with Engine(model, **PLAIN, **place) as engine:
        expected = alone(engine, first, params)
        second = [[*each, *own.token_ids, 5] for each, own in zip(first, expected, strict=True)]
        expected += alone(engine, second, params)

    drafts = {"speculation": speculation, "num_speculative_tokens": 3, "max_model_len": 128}
    schedules = [
        {"block_size": 16, "num_threads": 2},
        {"block_size": 4, "num_kv_blocks": 32, "max_num_batched_tokens": 13, "num_threads": 3},
        {"block_size": 2, "max_num_batched_tokens": 32, "max_num_seqs": 3, "num_threads": 1},
    ]
    for index, schedule in enumerate(schedules):
        if index == 1 and not place:
            monkeypatch.setattr(cuda, "graph_recorder", lambda device: lambda work: work)
        with Engine(model, **drafts, **schedule, **place) as engine:
            engine.internals.core.overlaps |= index > 0 and speculation == "ngram"
            assert replies(engine, first, params) + replies(engine, second, params) == expected
            stats = engine.stats()
            assert 0 < stats["accepted_tokens"] < stats["draft_tokens"] and is_idle(engine)
            assert stats["preemptions"] if index == 1 else stats["cached_tokens"]


@pytest.mark.slow
def test_budgets_preemption_and_threads_on_the_real_model():
    prompts = random_prompts([3, 6, 1, 9], 49152)
    assert_equal_under_every_schedule(
        REAL_MODEL, prompts, mixed_params(4, 10), 8, lambda turn: [1 + turn % 2], block_size=4
    )


@pytest.mark.slow
@pytest.mark.parametrize("kernels", EXACT_KERNELS)
def test_a_batch_of_300_rows(tiny, kernels):
    rng = random.Random(1)
    prompts, params = (
        random_prompts([rng.randint(1, 20) for _ in range(300)]),
        mixed_params(300, 16),
    )
    with Engine(
        tiny("odd_sizes", torch.bfloat16),
        max_num_seqs=300,
        max_num_batched_tokens=9000,
        **kernels,
        **PLAIN,
    ) as engine:
        together = replies(engine, prompts, params)
        assert sum(engine.stats()["steps"].values()) == 16
        assert together == alone(engine, prompts, params)


@pytest.mark.slow
def test_a_batch_of_300_rows_on_the_real_model():
    prompts, params = (
        random_prompts([1 + index % 5 for index in range(300)], 49152),
        mixed_params(300, 4),
    )
    with Engine(REAL_MODEL, max_num_seqs=300, max_num_batched_tokens=1024, **PLAIN) as engine:
        together = replies(engine, prompts, params)
        assert sum(engine.stats()["steps"].values()) == 4
        assert together[::7] == alone(engine, prompts[::7], params[::7])


@pytest.mark.grid
@pytest.mark.parametrize("kernels", EXACT_KERNELS)
@pytest.mark.parametrize("window", [None, 301])
def test_block_size_and_many_threads_on_a_long_context(tiny, window, kernels):
    model, prompts = (
        tiny("mistral", torch.bfloat16, sliding_window=window),
        random_prompts([1020, 510]),
    )
    results = []
    for block_size, threads, budget in [
        (16, 1, 512),
        (2, 5, 33),
        (6, 3, 2048),
        (40, 2, 255),
        (512, 8, 3),
    ]:
        options = {
            "block_size": block_size,
            "num_threads": threads,
            "max_num_batched_tokens": budget,
        }
        with Engine(model, **kernels, **options) as engine:
            results.append(replies(engine, prompts, mixed_params(2, 12)))
    assert all(result == results[0] for result in results)


def test_penalties_survive_preemption(tiny):
    prompts, params = random_prompts([20] * 3), greedy(60, frequency_penalty=1)
    with (
        Engine(tiny()) as roomy,
        Engine(tiny(), num_kv_blocks=8, max_num_batched_tokens=8) as tight,
    ):
        assert replies(tight, prompts, params) == replies(roomy, prompts, params)
        assert tight.stats()["preemptions"] > 0


def test_a_seed_fixes_the_draws_and_no_seed_does_not(engine):
    unseeded = SamplingParams(max_tokens=12, ignore_eos=True)
    first, *others = replies(engine, ["Hello"] * 6, [unseeded.replace(seed=0)] + [unseeded] * 5)
    assert first == reply(engine, "Hello", unseeded.replace(seed=0))
    assert len({tuple(output.token_ids) for output in others}) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("count", [None, 4])
@pytest.mark.parametrize("options", ON_A_CARD.values(), ids=ON_A_CARD)
def test_a_card_at_a_real_models_widths_with_and_without_drafts(tiny, options, count):
    widths = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    model = tiny("qwen3", torch.bfloat16, num_attention_heads=16, num_key_value_heads=8, **widths)
    prompts = [prompt * 2 for prompt in random_prompts([700, 3, 64, 129] + [9] * 60)]
    params = [each.replace(allowed_token_ids=range(4)) for each in mixed_params(64, 40)]
    with Engine(model, gpu_memory_utilization=0.2, **PLAIN, **options) as engine:
        expected = alone(engine, prompts, params)
    with Engine(
        model, gpu_memory_utilization=0.2, num_speculative_tokens=count, **options
    ) as engine:
        assert replies(engine, prompts, params) == expected
