"""Random requests at random moments, among aborts, new weights and sleep.

Each reply must equal, to the bit, that of the same request alone on a plain engine, under weights
that were current during its call. The workload is seeded, and the threads' timing is not.
"""

import asyncio
import contextlib
import random

import pytest
from safetensors.torch import load_file

from helpers import PLAIN, is_idle
from microengine import AsyncEngine, Engine, SamplingParams
from microengine.errors import EngineUnavailableError

FAMILIES = ["qwen3_next", "gemma3", "deepseek_v3", "qwen3_moe"]
FAMILIES += ["gemma4_edge", "lfm3", "nemotron_h", "qwen4_exp"]
WITH_MTP = {"qwen3_next", "deepseek_v3"}
OPTIONS = [
    {"n": 3},
    {"n": 11, "max_tokens": 3},
    {"prompt_logprobs": 2},
    {"cache_salt": "s"},
    {"priority": -1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"top_k": 5, "top_p": 0.6},
    {"logit_bias": {64: 6, 65: 6}},
    {"stop": ["aab", "cc"]},
    {"min_tokens": 3, "stop_token_ids": [66]},
    {"bad_words": ["aaa", "bab"]},
    {"dry_multiplier": 0.8, "dry_sequence_breakers": ["cb"]},
    {"no_repeat_ngram_size": 9},
    {"repetition_detection": {"max_pattern_size": 3, "min_count": 4}},
    {"logprob_token_ids": [64, 200]},
    {"prediction": "abcabbaacabcabcaaabbb"},
]
LIMITS = [
    {"allowed_token_ids": [64, 65, 66], "ignore_eos": True},
    {"ignore_eos": True},
    {"structured_outputs": {"regex": "[a-d]{3,40}(xy)*z"}},
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--rounds")))


def random_call(rng, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(64, 70), k=rng.randint(1, 9))
    options = {"max_tokens": rng.choice([3, 20, 33]), "temperature": rng.choice([0, 0.7, 3])}
    for more in (*rng.sample(OPTIONS, 3), rng.choice(LIMITS)):
        options |= more
    return prompt, SamplingParams(seed=rng.randrange(4), logprobs=1, **options)


def by_choice(deltas):
    choices = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return choices


async def play(engine, rng, calls, weights):
    """Returns, for each call, its deltas, whether it was whole, and its possible weights."""
    possible = {0}
    open_calls = []

    async def send(call, delay, abort_after):
        await asyncio.sleep(delay)
        while True:
            versions, deltas = set(possible), []
            open_calls.append(versions)
            try:
                async with contextlib.aclosing(engine.stream(*call)) as stream:
                    async for delta in stream:
                        deltas.append(delta)
                        if len(deltas) == abort_after and not delta.error:
                            return deltas, False, set(versions)
                if not any("asleep" in (delta.error or "") for delta in deltas):
                    return deltas, True, set(versions)
            except EngineUnavailableError:
                pass
            await asyncio.sleep(0.01)

    async def meddle(script):
        nonlocal possible
        for delay, action, version in script:
            await asyncio.sleep(delay)
            if action == "reset" or not weights[version]:
                await engine.reset_prefix_cache()
                continue
            if action == "sleep":
                await engine.sleep(1)
                await engine.wake_up()
                continue
            for versions in (possible, *open_calls):
                versions.add(version)
            await engine.update_weights(weights[version])
            possible = {version}

    actions = ["update", "update", "reset", "sleep"]
    script = [(rng.random() / 20, rng.choice(actions), rng.randrange(2)) for _ in range(4)]
    sends = [send(call, rng.random() / 10, rng.choice([0, 0, 0, 1, 6])) for call in calls]
    _, *records = await asyncio.wait_for(asyncio.gather(meddle(script), *sends), 120)
    await engine.reset_prefix_cache()  # which also waits for the last aborts
    return records


def test_each_reply_is_as_it_is_alone(family, tmp_path, seed):
    rng = random.Random(seed)
    name = FAMILIES[seed % len(FAMILIES)]
    folder = family(name)
    stored = load_file(folder / "model.safetensors")
    outer = [key for key in stored if ".layers." not in key and not key.startswith("mtp.")]
    norm = max(key for key in outer if "norm" in key)
    weights = [{norm: each} for each in (stored[norm], stored[norm].flip(0))]
    if name == "qwen4_exp":  # whose n-gram table rules out new weights
        weights = [None, None]
    same = {"dtype": rng.choice(["float32", "bfloat16"]), "max_model_len": 96, "num_threads": 1}
    block_size = rng.choice([2, 4, 16])
    engine = AsyncEngine(
        folder,
        **same,
        block_size=block_size,
        num_kv_blocks=rng.choice([112, 160, 640]) // block_size,
        max_num_seqs=rng.choice([2, 5, 16]),
        max_num_batched_tokens=rng.choice([5, 17, 512]),
        speculation=rng.choice(["ngram", "mtp" if name in WITH_MTP else "off"]),
        prefix_cache_dir=rng.choice([None, tmp_path, tmp_path]),
        prefix_cache_max_bytes=rng.choice([1 << 18, 1 << 30]),
    )
    stems = [rng.choices(range(64, 67), k=40) for _ in range(2)]
    calls = [random_call(rng, stems) for _ in range(12)]
    with contextlib.closing(engine):
        records = asyncio.run(play(engine, rng, calls, weights))
        assert is_idle(engine)

    expected = []
    with Engine(folder, **same, **PLAIN, max_num_seqs=1) as plain:
        for each in weights:
            if each:
                plain.update_weights(each)
            expected.append([by_choice(plain.stream(*call)) for call in calls])
    for index, (deltas, is_whole, versions) in enumerate(records):
        found = by_choice(deltas)
        rights = [expected[version][index] for version in versions]
        if not is_whole:
            rights = [{key: each[key][: len(found[key])] for key in found} for each in rights]
        if found not in rights:
            pytest.fail(f"{calls[index]} gave {found}")
