"""The whole engine, with transformers in float32 as the oracle."""

import dataclasses
import functools
import pydoc_data.topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import ALL_KERNELS, REAL_MODEL, greedy, random_prompts, replies
from microengine import Engine
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from tiny_checkpoints import FAMILIES

REAL_TEXT = " ".join(
    " ".join(pydoc_data.topics.topics[name] for name in ("execmodel", "objects", "types")).split()
)
REAL_PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8,",
    "Der Zug nach München fährt um",
    "今日はいい天気ですね。",
    "SELECT name FROM users WHERE",
    "Q: Why is the sky blue?\nA:",
    "A",
    "   \n\n\t",
    "I love this 🙂🙂 because",
    '{"name": "pump", "parts": [',
    "<|im_start|>user\nWrite a haiku about rain.<|im_end|>\n<|im_start|>assistant\n",
    "Dear neighbours,\n\nFrom Monday the lift",
    "The integral of x^2 from 0 to 3 equals",
    REAL_TEXT[:1500],
]
TINY_PROMPTS = random_prompts([1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 100, 200, 255, 530])


@functools.lru_cache(maxsize=1)
def oracle(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def oracle_logprobs(model, ids):
    return oracle(model)(torch.tensor([ids])).logits[0].log_softmax(-1)


def assert_matches_oracle(model, prompts, **options):
    """A run is the oracle's greedy run if each token is its argmax after the ones before it."""
    with Engine(model, dtype="float32", **options) as engine:
        results = engine.generate(prompts, greedy(64, logprobs=3))
    for result in results:
        output = result.outputs[0]
        expected = oracle_logprobs(model, result.prompt_token_ids + output.token_ids[:-1])[-64:]
        assert output.token_ids == expected.argmax(-1).tolist()
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(
            expected.amax(-1).tolist(), abs=1e-3
        )
        for entry, row in zip(output.logprobs, expected, strict=True):
            assert list(entry.top_logprobs.values()) == pytest.approx(
                row.topk(3).values.tolist(), abs=1e-3
            )
            assert list(entry.top_logprobs.values()) == pytest.approx(
                row[list(entry.top_logprobs)].tolist(), abs=1e-3
            )


@pytest.mark.grid
@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_families_in_float32(tiny, family, kernels):
    assert_matches_oracle(
        tiny(family), TINY_PROMPTS, cpu_kernels=kernels, max_num_batched_tokens=100
    )


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tied", [False, True])
def test_sharded_checkpoints_of_every_dtype(tiny, stored, tied):
    model = tiny(dtype=stored, shard_size="40KB", tie_word_embeddings=tied)
    assert len(list(model.glob("*.safetensors"))) > 2
    assert_matches_oracle(model, TINY_PROMPTS[:4])


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_sixteen_bit_modes_stay_close(tiny, dtype, kernels):
    model = tiny("odd_sizes", torch.bfloat16)
    with Engine(model, dtype=dtype, cpu_kernels=kernels) as engine:
        outputs = replies(engine, TINY_PROMPTS, greedy(8, logprobs=0))
    for prompt, output in zip(TINY_PROMPTS, outputs, strict=True):
        expected = oracle_logprobs(model, prompt + output.token_ids[:-1])[-8:][
            range(8), output.token_ids
        ]
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(
            expected.tolist(), abs=0.05
        )


@pytest.mark.slow
def test_real_model_in_float32():
    assert_matches_oracle(REAL_MODEL, REAL_PROMPTS)


@pytest.mark.slow
def test_real_model_equals_transformers_generate():
    messages = [
        {"role": "user", "content": "What is the capital of France? Answer in one sentence."}
    ]
    inputs = AutoTokenizer.from_pretrained(REAL_MODEL).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = oracle(REAL_MODEL).generate(
        **inputs, do_sample=False, max_new_tokens=40, repetition_penalty=1.3
    )
    with Engine(REAL_MODEL, dtype="float32") as engine:
        (result,) = engine.chat(
            messages, greedy(40, repetition_penalty=1.3).replace(ignore_eos=False)
        )
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected[0].tolist()


@functools.cache
def real_text_oracle():
    ids = AutoTokenizer.from_pretrained(REAL_MODEL).encode(REAL_TEXT[:20000])[:2000]
    assert len(ids) == 2000
    return ids, oracle_logprobs(REAL_MODEL, ids)


# The portable kernels compute what the AVX2 ones do, too slowly for this much text.
@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels", [name for name in ALL_KERNELS[:-1] if name != "portable"] or ["auto"]
)
def test_default_dtype_kl_on_real_text(kernels):
    ids, expected = real_text_oracle()
    with Engine(REAL_MODEL, cpu_kernels=kernels) as engine:
        runner, sequence = engine.internals.core.runner, Sequence(ids, 2001)
        assert engine.internals.core.scheduler.pool.reserve(sequence, 2000)
        batch = runner.build_batch([Span(sequence, 0, 2000, 2000)])
        host = dataclasses.replace(batch.host, num_outputs=2000)
        every_row = dataclasses.replace(batch, output_rows=batch.positions, host=host)
        ours = runner.forward(every_row).log_softmax(-1)
    assert ours.shape == expected.shape
    divergence = (expected.exp() * (expected - ours)).sum(-1).mean().item()
    print(f"mean KL with {kernels}: {divergence:.1e}")
    assert divergence <= 1e-3
