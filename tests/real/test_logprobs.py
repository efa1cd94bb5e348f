"""Real weights have outliers that random ones lack. transformers in float32 is the oracle."""

import gc
import pydoc_data.topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import GRANITE_3, GRANITE_4, REAL_MODEL, SMOLLM3, greedy, reply
from microengine import Engine, SamplingParams

pytestmark = pytest.mark.slow

PROSE = " ".join(pydoc_data.topics.topics["execmodel"].split())
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
NUM_TOKENS = 384
NUM_DRAWN = 16


@pytest.fixture(
    scope="module",
    params=[
        GRANITE_4,
        pytest.param(REAL_MODEL, marks=pytest.mark.large_model),
        pytest.param(GRANITE_3, marks=pytest.mark.large_model),
        pytest.param(SMOLLM3, marks=pytest.mark.large_model),
    ],
)
def oracle(request):
    """The model's name, some prose, its logprobs, and a greedy chat. The oracle is then freed."""
    name = request.param
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer.encode(PROSE)[:NUM_TOKENS]
    question = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        chat = model.generate(**question, do_sample=False, max_new_tokens=NUM_DRAWN)[0].tolist()
    del model
    gc.collect()
    return name, ids, logprobs, chat


def test_float32_gives_transformers_logprobs_and_text(oracle):
    name, ids, logprobs, chat = oracle
    with Engine(name, dtype="float32", max_model_len=1024) as engine:
        (scored,) = engine.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
        (answered,) = engine.chat(QUESTION, SamplingParams(temperature=0, max_tokens=NUM_DRAWN))
    ours = torch.tensor([entry.logprob for entry in scored.prompt_logprobs[1:]])
    gap = (ours - logprobs[range(len(ids) - 1), ids[1:]]).abs().max().item()
    print(f"{name}: largest gap in float32 {gap:.1e}")
    assert gap <= 2e-3
    assert answered.prompt_token_ids + answered.outputs[0].token_ids == chat


def test_the_default_dtype_is_close_and_exact(oracle, caplog):
    caplog.set_level("INFO", "microengine")
    name, ids, logprobs, _ = oracle
    rows = {}

    def keep(prompt, output, logits):
        rows[len(prompt)] = logits.log_softmax(-1)

    # With the prefix cache, each longer prompt costs a few tokens.
    prompts = [ids[:length] for length in range(1, len(ids) + 1, 3)]
    with Engine(name, max_model_len=1024) as engine:
        assert ", exact" in caplog.text
        alone = reply(engine, ids[:40], greedy(8, logprobs=2))
        engine.generate([ids], greedy(1))
        engine.generate(prompts, greedy(1, logits_processors=[keep]))
        together = engine.generate([ids[:9], ids[:40], ids[5:90]], greedy(8, logprobs=2))
    assert together[1].outputs[0].logprobs == alone.logprobs

    ours = torch.stack([rows[len(prompt)] for prompt in prompts])
    theirs = logprobs[[len(prompt) - 1 for prompt in prompts], : ours.shape[1]]
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    print(f"{name}: mean KL under the default dtype {divergence:.1e}")
    assert divergence < 1e-3
