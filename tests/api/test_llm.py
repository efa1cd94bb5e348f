"""`LLM` takes what vLLM scripts pass, and gives `Engine`'s results in vLLM's shapes."""

import io
import pickle

import numpy
import pytest
import torch
from PIL import Image

import tiny_loras
from family_cases import ask, media_bytes
from helpers import greedy, reply
from microengine import LLM, InvalidInputError, LoRARequest, SamplingParams
from tiny_checkpoints import CHAT_TEMPLATE, edit_json
from tiny_schemes import AWQ, as_awq, rewrite

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny):
    llm = LLM(model=tiny())
    yield llm
    llm.engine.close()


def ids_of(outputs):
    return [each.token_ids for output in outputs for each in output.outputs]


def assert_refused(name, call, *arguments, **keywords):
    with pytest.raises(InvalidInputError, match=name) as refusal:
        call(*arguments, **keywords)
    assert refusal.value.param == name


def test_an_ordinary_script(tiny):
    llm = LLM(
        model=str(tiny()),
        tokenizer=str(tiny()),
        tokenizer_mode="auto",
        dtype="half",
        seed=1,
        trust_remote_code=False,
        enable_chunked_prefill=True,
        enable_prefix_caching=None,
        tensor_parallel_size=1,
        gpu_memory_utilization=0.8,
        swap_space=4,
        max_model_len=128,
        enforce_eager=True,
        allowed_local_media_path="",
        disable_log_stats=True,
    )
    assert llm.engine.config.dtype == "float16"
    assert llm.engine.max_model_len == 128
    params = SamplingParams(n=2, temperature=0.8, top_p=0.95, top_k=-1, max_tokens=5, stop=[])
    outputs = llm.generate(["Hello", "The capital"], sampling_params=params, use_tqdm=False)

    assert [output.prompt for output in outputs] == ["Hello", "The capital"]
    assert [output.request_id for output in outputs] == ["0", "1"]
    for output in outputs:
        assert output.finished
        assert output.prompt_token_ids == llm.get_tokenizer().encode(output.prompt)
        assert [each.index for each in output.outputs] == [0, 1]
        for each in output.outputs:
            assert each.finished()
            assert each.text == llm.get_tokenizer().decode(each.token_ids, skip_special_tokens=True)
            assert each.logprobs is each.cumulative_logprob is output.prompt_logprobs is None
    assert pickle.loads(pickle.dumps(outputs)) == outputs


def test_every_form_of_prompt_gives_the_engines_reply(llm):
    ids = llm.get_tokenizer().encode("abc")
    expected = reply(llm.engine, "abc", greedy(6)).token_ids
    forms = ["abc", ids, numpy.array(ids), {"prompt": "abc"}, {"prompt_token_ids": ids}]
    forms += [{"prompt": "abc", "prompt_token_ids": ids, "multi_modal_data": None}]
    for form in forms:
        assert ids_of(llm.generate(form, greedy(6))) == [expected]
        assert (
            ids_of(llm.generate(prompts=[form, form], sampling_params=greedy(6))) == [expected] * 2
        )
    outputs = llm.generate(forms, greedy(6))
    assert [output.prompt for output in outputs] == ["abc", None, None, "abc", None, "abc"]
    assert ids_of(llm.generate(prompt_token_ids=[ids], sampling_params=greedy(6))) == [expected]
    assert llm.generate([]) == llm.chat([]) == []


def test_each_prompt_may_have_its_own_parameters_and_priority(tiny):
    order = []
    params = [
        greedy(count, logits_processors=[lambda ids, logits, count=count: order.append(count)])
        for count in (1, 2)
    ]
    outputs = LLM(tiny(), max_num_seqs=1).generate(["a", "b"], params, priority=[5, 0])
    assert list(map(len, ids_of(outputs))) == [1, 2]
    assert order == [2, 2, 1]


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_are_found_by_token_id(llm, count):
    params = SamplingParams(seed=0, max_tokens=12, logprobs=count, prompt_logprobs=count)
    expected = reply(llm.engine, "abcdef", params)
    (output,) = llm.generate("abcdef", params)
    (completion,) = output.outputs
    assert completion.token_ids == expected.token_ids
    assert completion.cumulative_logprob == sum(entry.logprob for entry in expected.logprobs)
    assert output.prompt_logprobs[0] is None

    found = completion.logprobs + output.prompt_logprobs[1:]
    for by_id, entry in zip(found, expected.logprobs + expected.prompt_logprobs[1:], strict=True):
        assert next(iter(by_id)) == entry.token_id
        values = {token: each.logprob for token, each in by_id.items()}
        assert values == entry.top_logprobs | {entry.token_id: entry.logprob}
        assert [by_id[token].rank for token in entry.top_logprobs] == list(range(1, count + 1))
        assert entry.token_id in entry.top_logprobs or by_id[entry.token_id].rank is None
        for token, each in by_id.items():
            assert each.decoded_token == llm.get_tokenizer().decode([token])


def test_the_seed_repeats_a_script_but_not_its_requests(tiny):
    def script(**options):
        llm = LLM(tiny(), **options)
        params = SamplingParams(max_tokens=12, ignore_eos=True)
        return ids_of(llm.generate(["a", "a"], params) + llm.generate("a", params))

    first = script()
    assert len(set(map(tuple, first))) == 3
    assert first == script(seed=0, max_num_seqs=1) != script(seed=1)


def test_without_parameters_the_models_own_apply(folder):
    edit_json(folder / "generation_config.json", do_sample=False)
    llm = LLM(folder, max_model_len=16)
    assert llm.get_default_sampling_params().temperature == 0
    assert ids_of(llm.generate("abc")) == [reply(llm.engine, "abc", None).token_ids]


@pytest.mark.parametrize(
    "keywords",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"add_generation_prompt": True, "chat_template": "Note. " + CHAT_TEMPLATE},
    ],
)
def test_chat_is_generate_on_the_templates_text(llm, keywords):
    messages = [*MESSAGES, {"role": "assistant", "content": "Well"}]
    text = llm.get_tokenizer().apply_chat_template(messages, tokenize=False, **keywords)
    (expected,) = llm.generate(text, greedy(6))
    outputs = llm.chat(messages, greedy(6), False, **keywords)
    outputs += llm.chat(messages=[messages] * 2, sampling_params=greedy(6), **keywords)
    assert [(each.prompt, each.outputs) for each in outputs] == [(text, expected.outputs)] * 3


def test_reasoning_stays_in_a_chats_text(tiny):
    template = CHAT_TEMPLATE + "{{ greeting }}<think>"
    llm = LLM(tiny(), chat_template=template)
    params = greedy(4, allowed_token_ids=llm.get_tokenizer().encode("a"))
    keywords = {"chat_template_kwargs": {"greeting": "Oh"}}
    assert llm.engine.chat(MESSAGES, params, **keywords)[0].outputs[0].reasoning == "aaaa"
    (output,) = llm.chat(MESSAGES, params, **keywords)
    assert output.prompt.endswith("Oh<think>")
    assert output.outputs[0].text == "aaaa"


def test_images_go_with_a_prompt_or_with_messages(family):
    llm = LLM(family("qwen3_5"), limit_mm_per_prompt={"image": 1})
    params = greedy(4, logprobs=0)
    (expected,) = llm.chat(ask(["image"]), params)
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    text = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    image = Image.open(io.BytesIO(media_bytes("image")))
    (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, params)
    assert output.prompt_token_ids == expected.prompt_token_ids
    assert output.outputs == expected.outputs

    for media in ({"audio": []}, {"image": "a.png"}):
        prompt = {"prompt": text, "multi_modal_data": media}
        assert_refused("multi_modal_data", llm.generate, prompt)
    with pytest.raises(InvalidInputError, match="refused the media"):
        llm.generate({"prompt": "no placeholder", "multi_modal_data": {"image": image}})
    with pytest.raises(InvalidInputError, match="the limit is 1"):
        llm.generate({"prompt": text, "multi_modal_data": {"image": [image] * 2}})


def test_lora_requests(tiny, tmp_path):
    llm = LLM(tiny(), enable_lora=True, max_loras=1, max_lora_rank=16, max_cpu_loras=2)
    request = LoRARequest("tuned", 1, str(tiny_loras.save(tiny(), tmp_path)))
    tuned, plain = llm.generate(["abc", "abc"], greedy(8), lora_request=[request, None])
    assert (tuned.lora_request, plain.lora_request) == (request, None)
    assert ids_of([tuned]) == ids_of(llm.engine.generate("abc", greedy(8), lora_request=request))
    assert ids_of([tuned]) != ids_of([plain])
    expected = llm.engine.chat(MESSAGES, greedy(8), lora_request=request)
    assert ids_of(llm.chat(MESSAGES, greedy(8), lora_request=request)) == ids_of(expected)


def test_sleep_and_the_prefix_cache(tiny):
    llm = LLM(tiny(), enable_sleep_mode=True)
    expected = ids_of(llm.generate("a" * 40, greedy(4)))
    assert llm.reset_prefix_cache() is True
    assert ids_of(llm.generate("a" * 40, greedy(4))) == expected
    assert llm.engine.stats()["cached_tokens"] == 0
    llm.sleep(level=1)
    llm.wake_up(tags=["weights"])
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate("a")
    llm.wake_up()
    assert ids_of(llm.generate("a" * 40, greedy(4))) == expected


def test_the_scripts_tokenizer_cannot_change_the_engines(llm):
    llm.get_tokenizer()(["abcdef"], truncation=True, max_length=2)
    assert len(llm.generate("abcdef", greedy(1))[0].prompt_token_ids) == 6


def test_a_reply_that_fails_raises(llm):
    with pytest.raises(RuntimeError, match="division by zero"):
        llm.generate("a", greedy(2, logits_processors=[lambda ids, logits: 1 / 0]))


@pytest.mark.parametrize("dtype", ["float", torch.float32])
def test_other_names_for_a_dtype(tiny, dtype):
    assert LLM(tiny(), dtype=dtype).engine.config.dtype == "float32"


def test_trust_is_refused_only_if_the_model_brings_code(folder):
    LLM(folder, trust_remote_code=True)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert_refused("trust_remote_code", LLM, folder, trust_remote_code=True)
    LLM(folder)


def test_quantization_may_name_the_checkpoints_format(tiny, tmp_path):
    LLM(rewrite(tiny(), tmp_path / "m", as_awq, AWQ), quantization="awq")
    LLM(tmp_path / "m", quantization="awq_marlin")
    assert_refused("quantization", LLM, tiny(), quantization="awq")
    assert LLM(tiny(), quantization="int8").engine.config.quantization == "int8"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer", "other/tokenizer"),
        ("tokenizer_revision", "v2"),
        ("tokenizer_mode", "slow"),
        ("skip_tokenizer_init", True),
        ("cpu_offload_gb", 4),
        ("kv_cache_dtype", "fp8"),
        ("pipeline_parallel_size", 2),
        ("runner", "pooling"),
        ("hf_overrides", {"rope_theta": 1}),
        ("max_logprobs", -1),
        ("quantization", "bitsandbytes"),
        ("dtype", "int8"),
        ("gpu_memory_utilization", 2),
        ("enable_lora", "yes"),
        ("seed", "one"),
        ("no_such_option", 1),
    ],
)
def test_options_that_are_refused(tiny, name, value):
    assert_refused(name, LLM, tiny(), **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sampling_params", [greedy(1)] * 2),
        ("sampling_params", {"temperature": 0}),
        ("lora_request", [None] * 2),
        ("use_tqdm", print),
        ("tokenization_kwargs", {"truncation": True}),
        ("mm_processor_kwargs", {"fps": 1}),
    ],
)
def test_arguments_that_are_refused(llm, name, value):
    assert_refused(name, llm.generate, "a", **{name: value})
    assert_refused(name, llm.chat, MESSAGES, **{name: value})


def test_prompts_and_conversations_that_are_refused(llm):
    assert_refused("prompts", llm.generate)
    assert_refused("prompt", llm.generate, {})
    assert_refused("prompt_embeds", llm.generate, {"prompt_embeds": torch.zeros(1, 64)})
    image = {"image": Image.new("RGB", (8, 8))}
    assert_refused("multi_modal_data", llm.generate, {"prompt": "a", "multi_modal_data": image})
    assert_refused("continue_final_message", llm.chat, MESSAGES, continue_final_message=True)
    assert_refused("best_of", SamplingParams, best_of=2)
