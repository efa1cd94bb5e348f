"""How requests choose adapters, and what happens as those come and go."""

import asyncio
import gc
import shutil

import pytest
from safetensors.torch import load_file

from helpers import PLAIN, greedy, random_prompts
from microengine import AsyncEngine, Engine, InvalidInputError, LoRARequest
from microengine.outputs import join_deltas
from tiny_checkpoints import edit_json
from tiny_loras import replies, reply

(PROMPT,) = random_prompts([50])  # three whole blocks
PARAMS = greedy(8, logprobs=0)
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folders(tiny, lora):
    return {"one": lora(tiny()), "two": lora(tiny(), seed=1)}


@pytest.fixture(scope="module")
def expected(tiny, folders):
    """The logprobs of each adapter's reply, and of the base's, with no cache."""
    with Engine(tiny(), lora_modules=folders, **PLAIN) as engine:
        logprobs = {name: answer(engine, name) for name in [*folders, None]}
    assert logprobs["one"] != logprobs["two"] != logprobs[None] != logprobs["one"]
    return logprobs


@pytest.fixture
def engine(tiny, folders):
    with Engine(tiny(), lora_modules=folders) as engine:
        yield engine


def answer(engine, choice):
    return reply(engine, PROMPT, PARAMS, choice).logprobs


def filled_slots(engine):
    gc.collect()
    engine.reset_prefix_cache()  # it is done after the frees that were asked for before it
    return engine.internals.core.runner.passes[-1].loras.slots


def test_a_name_a_request_or_a_list(engine, folders, expected):
    request = LoRARequest("any name", 1, folders["two"])
    assert answer(engine, request) == expected["two"]
    outputs = replies(engine, [PROMPT] * 3, PARAMS, ["one", None, request])
    assert [each.logprobs for each in outputs] == [expected["one"], expected[None], expected["two"]]
    outputs = replies(engine, [PROMPT] * 2, PARAMS, "one")
    assert [each.logprobs for each in outputs] == [expected["one"]] * 2


def test_chat_and_stream(engine):
    (result,) = engine.chat(MESSAGES, PARAMS, lora_request="one")
    logprobs = reply(engine, result.prompt_token_ids, PARAMS, "one").logprobs
    assert result.outputs[0].logprobs == logprobs
    deltas = list(engine.stream(MESSAGES, PARAMS, lora_request="one"))
    assert join_deltas(deltas).logprobs == logprobs


def test_the_async_engine(tiny, folders, expected):
    async def main():
        async with AsyncEngine(tiny(), lora_modules={"one": folders["one"]}) as engine:
            await engine.load_lora("two", folders["two"])
            calls = [engine.generate(PROMPT, PARAMS, lora_request=name) for name in expected]
            results = await asyncio.gather(*calls)
            await engine.unload_lora("two")
            with pytest.raises(InvalidInputError, match="no adapter 'two'"):
                await engine.generate(PROMPT, PARAMS, lora_request="two")
        return [result.outputs[0].logprobs for (result,) in results]

    assert asyncio.run(main()) == list(expected.values())


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("three", "no adapter 'three'; those loaded are: 'one', 'two'"),
        (["one", None], "2 entries for 1 prompts"),
        (1, "must be a name or a LoRARequest"),
        ([["one"]], "must be a name or a LoRARequest"),
    ],
)
def test_a_bad_choice_is_refused(engine, choice, cause):
    with pytest.raises(InvalidInputError, match=cause):
        answer(engine, choice)


def test_bad_names_and_paths_are_refused(engine, folders):
    with pytest.raises(InvalidInputError, match="lora_int_id must be above 0"):
        LoRARequest("one", 0, folders["one"])
    with pytest.raises(InvalidInputError, match="path must be a folder or a hub name"):
        answer(engine, LoRARequest("one", 1, ["a list"]))
    with pytest.raises(InvalidInputError, match="path must be a folder or a hub name"):
        engine.load_lora("three", "")
    with pytest.raises(InvalidInputError, match="name must be text"):
        engine.load_lora("", folders["one"])
    with pytest.raises(InvalidInputError, match="no adapter 'three'"):
        engine.unload_lora("three")


def test_the_prefix_cache_keeps_adapters_apart(engine, expected):
    for cached_tokens in (0, 3 * 48):
        assert {name: answer(engine, name) for name in expected} == expected
        assert engine.stats()["cached_tokens"] == cached_tokens


def test_the_prefix_cache_keeps_two_versions_of_a_name_apart(engine, folders, adapter, expected):
    engine.load_lora("latest", adapter)
    assert answer(engine, "latest") == expected["one"]
    shutil.copytree(folders["two"], adapter, dirs_exist_ok=True)
    assert answer(engine, "latest") == expected["one"]  # the files are read only at a load
    engine.load_lora("latest", adapter)
    assert answer(engine, "latest") == expected["two"]

    edit_json(adapter / "adapter_config.json", lora_alpha=9)
    engine.load_lora("latest", adapter)
    assert answer(engine, "latest") != expected["two"]
    assert engine.stats()["cached_tokens"] == 48  # only the second reply found its prompt


def test_a_request_is_read_again_for_a_new_id_or_with_load_inplace(
    engine, folders, adapter, expected
):
    assert answer(engine, LoRARequest("a", 1, adapter)) == expected["one"]
    shutil.copytree(folders["two"], adapter, dirs_exist_ok=True)
    assert answer(engine, LoRARequest("a", 1, adapter)) == expected["one"]
    assert answer(engine, LoRARequest("a", 2, adapter)) == expected["two"]
    assert answer(engine, LoRARequest("a", 1, adapter, load_inplace=True)) == expected["two"]
    assert answer(engine, LoRARequest("a", 1, adapter)) == expected["two"]


def test_a_new_request_at_each_training_step_takes_bounded_memory(engine, folders):
    for step in range(1, 41):
        reply(engine, [1], greedy(1), LoRARequest("policy", step, folders["one"]))
    assert len(filled_slots(engine)) == len(folders) + 32


@pytest.mark.parametrize("change", ["unload", "replace"])
def test_a_reply_in_flight_ends_on_the_adapter_that_it_began_with(tiny, folders, expected, change):
    with Engine(tiny(), lora_modules={"tuned": folders["one"]}, speculation="off") as engine:
        stream = engine.stream(PROMPT, PARAMS, lora_request="tuned")
        first = next(stream)
        if change == "unload":
            engine.unload_lora("tuned")
        newer = "other" if change == "unload" else "tuned"
        engine.load_lora(newer, folders["two"])
        assert filled_slots(engine) == {1, 2}

        assert join_deltas([first, *stream]).logprobs == expected["one"]
        assert filled_slots(engine) == {2}
        assert answer(engine, newer) == expected["two"]


def test_a_slot_that_is_used_again_keeps_nothing_of_its_last_adapter(tiny, lora, folders):
    narrow = lora(tiny(), r=1, target_modules=["v_proj"])
    with Engine(tiny(), lora_modules={"narrow": narrow}) as engine:
        logprobs = answer(engine, "narrow")
    with Engine(tiny(), lora_modules={"one": folders["one"]}) as engine:
        answer(engine, "one")
        engine.unload_lora("one")
        assert filled_slots(engine) == set()
        engine.load_lora("narrow", narrow)
        assert filled_slots(engine) == {1}
        assert answer(engine, "narrow") == logprobs


def test_adapters_outlast_sleep_and_new_weights(engine, folder, folders, expected):
    engine.sleep()
    engine.wake_up()
    assert answer(engine, "one") == expected["one"]

    name = "model.layers.0.self_attn.q_proj.weight"
    weight = load_file(folder / "model.safetensors")[name]
    engine.update_weights({name: 2 * weight})
    assert answer(engine, "one") != expected["one"]
    engine.update_weights({name: weight})
    assert answer(engine, "one") == expected["one"]
