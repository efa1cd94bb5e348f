"""What is particular to Qwen4: the indexer's ties, and the table that stays in its file."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen4_exp import modeling_qwen4_exp

import tiny_families
from helpers import ALL_KERNELS, greedy, random_prompts, reply
from microengine import Engine, InvalidInputError, ModelLoadError

(PROMPT,) = random_prompts([50])


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def logprobs(folder, prompt=PROMPT, **options):
    with Engine(folder, dtype="float32", **options) as engine:
        (result,) = engine.generate([prompt], greedy(1, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])


def assert_matches_transformers(folder, prompt, **options):
    model = tiny_families.load(folder, attn_implementation="eager").requires_grad_(False)
    scores = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    expected = scores[range(len(scores)), prompt[1:]]
    torch.testing.assert_close(logprobs(folder, prompt, **options), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", [*ALL_KERNELS, pytest.param("triton", marks=pytest.mark.slow)])
def test_of_groups_that_tie_the_first_are_chosen(family, tmp_path, monkeypatch, request, kernels):
    def score_nothing(tensors):
        for name in filter(lambda name: "index_qk_proj" in name, tensors):
            tensors[name][:-24] = 0

    select = modeling_qwen4_exp.select_topk_indices
    monkeypatch.setattr(
        modeling_qwen4_exp, "select_topk_indices", lambda *given: select(*given, deterministic=True)
    )
    folder = rewritten(family("qwen4_exp"), tmp_path / "m", score_nothing)
    if kernels == "triton":
        request.getfixturevalue("interpreted_engine")
    assert_matches_transformers(folder, PROMPT[:26], cpu_kernels=kernels.replace("triton", "auto"))


@pytest.mark.parametrize("budget", [1, 64])
def test_no_ngram_reaches_back_past_the_end_of_a_text(family, budget):
    end = tiny_families.make_tokenizer().eos_token_id
    prompt = [*PROMPT[:5], end, *PROMPT[5:9], end, end, 7, end, 8, 9, 10]
    assert_matches_transformers(family("qwen4_exp"), prompt, max_num_batched_tokens=budget)


def test_a_table_in_fp8_with_one_scale(family, tmp_path):
    def rounded(change):
        def apply(tensors):
            for name in [name for name in tensors if ".ngram_embedding." in name]:
                tensors[name] = change((4 * tensors[name]).to(torch.float8_e4m3fn))
            tensors[name.partition("shard")[0] + "weight_scale"] = torch.tensor([0.25])

        return apply

    stored = rewritten(family("qwen4_exp"), tmp_path / "a", rounded(lambda codes: codes))
    dense = rewritten(family("qwen4_exp"), tmp_path / "b", rounded(lambda codes: codes.float() / 4))
    assert torch.equal(logprobs(stored), logprobs(dense))


@pytest.mark.parametrize(("shard", "cause"), [(1, "no tensor .*shard_1"), (3, "within its table")])
def test_a_missing_shard_is_named(family, tmp_path, shard, cause):
    def drop(tensors):
        del tensors[next(name for name in tensors if f"shard_{shard}." in name)]

    with pytest.raises(ModelLoadError, match=cause):
        Engine(rewritten(family("qwen4_exp"), tmp_path / "m", drop))


def test_new_weights_are_refused_and_the_old_ones_stay(family):
    with Engine(family("qwen4_exp")) as engine:
        expected = reply(engine, PROMPT, greedy(3, logprobs=0))
        with pytest.raises(InvalidInputError, match="n-gram table"):
            engine.update_weights(family("qwen4_exp"))
        assert reply(engine, PROMPT, greedy(3, logprobs=0)) == expected


@pytest.mark.parametrize(("name", "cause"), [("qwen4", "streams"), ("granite4_h", "Mamba-2")])
def test_what_cannot_be_split_says_why(family, name, cause):
    with pytest.raises(InvalidInputError, match=f"cannot be split: .*{cause}"):
        Engine(family(name), tensor_parallel_size=2)
