"""A GGUF file's settings mean what they mean to llama.cpp, or the file is refused by name."""

import math

import pytest

import tiny_gguf
from helpers import greedy, reply
from microengine import Engine, ModelLoadError
from microengine.models.checkpoint import open_checkpoint
from microengine.models.families.positions import rope_of
from microengine.models.find import find_files
from tiny_checkpoints import CHAT_TEMPLATE

BOS = 256
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def write(tiny, tmp_path):
    """Writes a tiny model with some keys changed. None removes a key."""

    def write(changes, folder=None):
        def edit(keys, _):
            keys.update(changes)
            for key in [key for key in keys if keys[key] is None]:
                del keys[key]

        return tiny_gguf.write(folder or tiny(), tmp_path / "model.gguf", edit=edit)

    return write


def sampling(**keys):
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def test_suppressed_tokens_are_never_drawn(write):
    params = greedy(20, allowed_token_ids=[5, 6, 7])
    drawn = set(reply(Engine(write({})), "abc", params).token_ids)
    (kept, *_) = sorted({5, 6, 7} - {min(drawn)})
    suppressed = sorted({5, 6, 7} - {kept})
    path = write({"tokenizer.ggml.suppress_tokens": [*suppressed, -1, 9999]})
    assert find_files(str(path)).generation_config()["suppress_tokens"] == suppressed
    assert set(reply(Engine(path), "abc", params).token_ids) == {kept}


@pytest.mark.parametrize(
    ("keys", "penalty"),
    [
        (sampling(penalty_repeat=1.1), 1.1),
        (sampling(penalty_repeat=1.1, penalty_last_n=2048), 1.1),
        (sampling(penalty_repeat=1.1, penalty_last_n=0), None),
        (sampling(penalty_last_n=64, mirostat=0, mirostat_tau=5.0, xtc_probability=0.0), None),
        (sampling(xtc_probability=0.5, xtc_threshold=1.0), None),
    ],
)
def test_samplers_that_are_off_or_that_we_have_are_accepted(write, keys, penalty):
    assert find_files(str(write(keys))).generation_config().get("repetition_penalty") == penalty


@pytest.mark.parametrize(
    "keys",
    [
        sampling(mirostat=2),
        sampling(xtc_probability=0.5),
        sampling(sequence="temperature;top_k"),
        sampling(penalty_last_n=64, penalty_repeat=1.1),
        {"tokenizer.ggml.suppress_tokens": [1.5]},
        {"tokenizer.ggml.pre": None},
        {"tokenizer.ggml.pre": "default"},
        {"llama.rope.scaling.attn_factor": 1.2},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(write, keys):
    with pytest.raises(ModelLoadError, match=next(iter(keys))):
        Engine(write(keys))


@pytest.mark.parametrize("kind", [1, 4])
def test_an_end_marker_of_another_type_ends_a_reply_and_is_one_token(tiny, tmp_path, kind):
    def edit(keys, _):
        keys["tokenizer.ggml.tokens"][256] = "<|tool_response>"
        keys["tokenizer.ggml.token_type"][256] = kind

    engine = Engine(tiny_gguf.write(tiny(), tmp_path / "model.gguf", edit=edit))
    forced = greedy(5, allowed_token_ids=[256]).replace(ignore_eos=False)
    (result,) = engine.generate(["<|tool_response>"], forced)
    assert list(result.prompt_token_ids) == [256]
    assert result.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<|endoftext|>"])
def test_a_chat_has_exactly_one_bos_whoever_writes_it(write, tiny, start):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": BOS}
    path = write(keys | {"tokenizer.chat_template": start + CHAT_TEMPLATE})
    (plain,) = Engine(tiny()).chat(MESSAGES, greedy(1))
    (result,) = Engine(path).chat(MESSAGES, greedy(1))
    assert list(result.prompt_token_ids) == [BOS, *plain.prompt_token_ids]
    (given,) = Engine(path, chat_template=start + CHAT_TEMPLATE).chat(MESSAGES, greedy(1))
    assert given.prompt_token_ids == result.prompt_token_ids


def test_phi_3s_window_is_ignored_as_in_llama_cpp(write, family):
    path = write({"phi3.attention.sliding_window": 8}, family("phi3"))
    assert open_checkpoint(str(path), None).config.sliding_window is None


def test_yarns_attention_factor_and_betas_are_ignored_as_in_llama_cpp(write, tiny):
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
    unread = {"yarn_attn_factor": 0.878, "yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0}
    ropes = []
    for keys in (yarn, yarn | unread):
        keys = {f"qwen3.rope.scaling.{key}": value for key, value in keys.items()}
        config = open_checkpoint(str(write(keys, tiny("qwen3"))), None).config
        ropes.append(rope_of(config, config.head_dim))
    assert ropes[0].frequencies.equal(ropes[1].frequencies)
    assert ropes[1].scale == pytest.approx(1 + 0.1 * math.log(4))


@pytest.mark.parametrize(
    ("keys", "full", "local_theta"),
    [
        ({"rope.global.freq_base": 1e6}, {"rope_theta": 1e6}, 1e4),
        ({"rope.global.freq_base": 5e5, "rope.local.freq_base": 99.0}, {"rope_theta": 5e5}, 99),
        (
            {"mm.tokens_per_image": 256, "context_length": 131_072},
            {"rope_theta": 1e6, "rope_type": "linear", "factor": 8},
            1e4,
        ),
    ],
)
def test_ollamas_gemma_3_has_gemmas_ropes(write, family, keys, full, local_theta):
    absent = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa"])
    absent |= dict.fromkeys(["rope.scaling.type", "rope.scaling.factor"])
    keys = {f"gemma3.{key}": value for key, value in (absent | keys).items()}
    ropes = find_files(str(write(keys, family("gemma3")))).config()["rope_parameters"]
    assert ropes["full_attention"] == {"rope_type": "default"} | full
    assert ropes["sliding_attention"]["rope_theta"] == local_theta
