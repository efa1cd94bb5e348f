"""In a batch of several adapters and the base, each request has the bits that it has alone."""

import itertools
import random

import pytest
import torch

from helpers import INSTRUCTION_SETS, PLAIN, greedy, is_idle
from microengine import Engine
from microengine_kernels import cuda
from on_demand import tiny_gguf, tiny_schemes
from schedules import mixed_params
from tiny_loras import ATTENTION, alone, replies, reply

# Few distinct tokens, so that n-grams give drafts.
PROMPTS = [random.Random(size).choices(range(60, 64), k=size) for size in (37, 3, 14, 1, 22, 9, 30)]
PARAMS = [each.replace(prompt_logprobs=0) for each in mixed_params(len(PROMPTS), max_tokens=12)]
CHOICES = ["all", None, "wide", "narrow", "all", "wide", None]
TIGHT = {"block_size": 4, "num_kv_blocks": 20, "max_num_batched_tokens": 11}
DRAFTS = {"num_speculative_tokens": 3}


def expected_replies(model, modules, **fixed):
    """The base model's replies come from an engine that has no adapter."""
    with Engine(model, lora_modules=modules, **PLAIN, **fixed) as engine:
        tuned = alone(engine, PROMPTS, PARAMS, CHOICES)
    with Engine(model, **PLAIN, **fixed) as engine:
        plain = alone(engine, PROMPTS, PARAMS, [None] * len(PROMPTS))
    for choice, one, other in zip(CHOICES, tuned, plain, strict=True):
        assert (one == other) == (choice is None)
    return tuned


def assert_exact(model, modules, schedules=({}, TIGHT | DRAFTS), **fixed):
    """Returns the counts of the last schedule."""
    expected = expected_replies(model, modules, **fixed)
    for schedule in schedules:
        with Engine(model, lora_modules=modules, **schedule, **fixed) as engine:
            assert replies(engine, PROMPTS, PARAMS, CHOICES) == expected, schedule
            assert is_idle(engine)
            stats = engine.stats()
    return stats


@pytest.mark.grid
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_every_schedule(tiny, modules, kernels, dtype):
    base = tiny("odd_sizes")
    schedules = [
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 512, "num_threads": 3},
        {"max_num_batched_tokens": 7, "num_threads": 1, "max_num_seqs": 3},
        TIGHT | DRAFTS,
    ]
    stats = assert_exact(base, modules(base), schedules, cpu_kernels=kernels, dtype=dtype)
    assert stats["preemptions"]
    assert stats["draft_tokens"]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_that_are_quantized_at_load(tiny, modules, quantization):
    assert_exact(tiny(), modules(tiny()), quantization=quantization, dtype="bfloat16")


def test_a_gguf_file_whose_fused_matrices_mix_types(tiny, modules, tmp_path):
    base = tiny(hidden_size=256, intermediate_size=256)
    model = tiny_gguf.write(base, tmp_path / "model.gguf", ["Q4_K", "Q6_K", "F16", "Q8_0", "Q4_0"])
    assert_exact(model, modules(base))


@pytest.mark.parametrize("preset", ["W8A8", "FP8_DYNAMIC"])
def test_a_quantized_checkpoint(tiny, modules, tmp_path, preset):
    assert_exact(tiny_schemes.compress(tiny(), tmp_path / "model", preset), modules(tiny()))


def test_a_draft_model_drafts_for_every_adapter(tiny, modules):
    stats = assert_exact(tiny(), modules(tiny()), [DRAFTS | {"draft_model": tiny()}])
    assert 0 < stats["accepted_tokens"] < stats["draft_tokens"]


def test_a_hybrid_mixture_with_its_mtp_head(family, lora):
    base = family("qwen3_next")
    modules = {
        "all": lora(base, target_modules=[*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        "narrow": lora(base, r=1, target_modules=["shared_expert.up_proj"]),
        "wide": lora(base, r=18, target_modules=["q_proj", "lm_head"]),
    }
    stats = assert_exact(base, modules, [{}, TIGHT | DRAFTS | {"speculation": "mtp"}])
    assert stats["draft_tokens"]


def test_many_rows_of_many_adapters(tiny, lora):
    """An adapter has more rows than the kernels take as one group."""
    folders = [lora(tiny(), seed=seed) for seed in range(3)]
    modules = {str(index): folders[index % 3] for index in range(70)}
    choices = [*modules, *["0"] * 40]
    params = greedy(3, logprobs=0)
    with Engine(tiny(), lora_modules=modules, **PLAIN) as engine:
        expected = [reply(engine, [1, 2], params, name) for name in "012"]
        outputs = replies(engine, [[1, 2]] * len(choices), params, choices)
    assert outputs == [expected[int(name) % 3] for name in choices]


def test_the_choices_of_one_prompt_share_its_adapter(tiny, modules):
    params = greedy(5, logprobs=0)
    with Engine(tiny(), lora_modules=modules(tiny())) as engine:
        expected = reply(engine, PROMPTS[0], params, "all").logprobs
        engine.reset_prefix_cache()
        sampled = params.replace(n=3, temperature=1, top_k=1)
        (result,) = engine.generate(PROMPTS[0], sampled, lora_request="all")
    assert [output.logprobs for output in result.outputs] == [expected] * 3


@pytest.mark.parametrize("limits", [{"speculation": "off"}, TIGHT | DRAFTS], ids=str)
def test_graphs_with_overlapped_steps(tiny, modules, monkeypatch, limits):
    expected = expected_replies(tiny(), modules(tiny()))
    replays = []
    # Like a real graph, the stand-in sees only the tensors that it was recorded on.
    monkeypatch.setattr(
        cuda, "graph_recorder", lambda device: lambda work: lambda: replays.append(work())
    )
    with Engine(tiny(), lora_modules=modules(tiny()), **limits) as engine:
        engine.internals.core.overlaps = True
        replays.clear()  # those of the start-up check
        assert replies(engine, PROMPTS, PARAMS, CHOICES) == expected
        assert len(replays) == sum(engine.stats()["steps"].values())


def test_graphs_are_recorded_again_only_for_an_adapter_that_reaches_further(
    tiny, lora, monkeypatch
):
    recorded = []
    monkeypatch.setattr(
        cuda, "graph_recorder", lambda device: lambda work: recorded.append(work) or work
    )

    def records(name, **settings):
        recorded.clear()
        engine.load_lora(name, lora(tiny(), **settings))
        return bool(recorded)

    with Engine(tiny()) as engine:
        assert records("first", target_modules=ATTENTION)
        assert not records("alike", target_modules=ATTENTION, seed=1)
        assert records("further")
        assert not records("first", seed=1)


def test_an_adapter_that_does_not_fit_in_memory_harms_no_other(tiny, lora, monkeypatch):
    is_full = False

    def record(work):
        if is_full:
            raise torch.OutOfMemoryError
        return work

    monkeypatch.setattr(cuda, "graph_recorder", lambda device: record)
    modules = {"first": lora(tiny(), target_modules=ATTENTION)}
    with Engine(tiny(), lora_modules=modules) as engine:
        expected = reply(engine, PROMPTS[0], PARAMS[0], "first")
        is_full = True
        with pytest.raises(torch.OutOfMemoryError):
            engine.load_lora("second", lora(tiny()))
        assert reply(engine, PROMPTS[0], PARAMS[0], "first") == expected
        is_full = False
        engine.load_lora("second", lora(tiny()))
        assert reply(engine, PROMPTS[0], PARAMS[0], "first") == expected


def test_two_ranks(tiny, modules):
    base = tiny("odd_sizes", num_attention_heads=4, hidden_size=76, tie_word_embeddings=True)
    first, *others = modules(base).items()
    on_one_rank = expected_replies(base, modules(base))
    with Engine(base, tensor_parallel_size=2, lora_modules=dict([first]), **DRAFTS) as engine:
        for name, folder in others:
            engine.load_lora(name, folder)
        outputs = replies(engine, PROMPTS, PARAMS, CHOICES)
        engine.reset_prefix_cache()
        assert outputs == alone(engine, PROMPTS, PARAMS, CHOICES)
        engine.unload_lora("all")
        engine.load_lora("again", first[1])
        assert reply(engine, PROMPTS[0], PARAMS[0], "again") == outputs[0]
    assert logprobs_of(outputs) == pytest.approx(logprobs_of(on_one_rank), abs=1e-4)


def logprobs_of(outputs):
    entries = itertools.chain.from_iterable(output.logprobs for output in outputs)
    return [entry.logprob for entry in entries]


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_every_schedule_on_a_card(tiny, modules, quantization):
    schedules = [{}, {"enforce_eager": True}, TIGHT | DRAFTS]
    options = {"device": "cuda", "dtype": "bfloat16", "gpu_memory_utilization": 0.2}
    assert_exact(tiny(), modules(tiny()), schedules, quantization=quantization, **options)


@pytest.mark.gpu
def test_a_cards_graphs_follow_loads_unloads_and_sleep(tiny, lora):
    folders = [lora(tiny()), lora(tiny(), seed=1), lora(tiny(), r=40)]
    options = {"device": "cuda", "dtype": "bfloat16", "gpu_memory_utilization": 0.2} | PLAIN

    def run(engine):
        outputs = []
        for folder in folders * 2:
            engine.load_lora("tuned", folder)
            outputs += replies(engine, PROMPTS[:2], PARAMS[:2], ["tuned", None])
        engine.sleep()
        engine.wake_up()
        return outputs + replies(engine, PROMPTS[:2], PARAMS[:2], ["tuned", None])

    with Engine(tiny(), enforce_eager=True, **options) as engine:
        expected = run(engine)
    with Engine(tiny(), **options) as engine:
        assert run(engine) == expected
