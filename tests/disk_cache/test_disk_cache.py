"""The prefix cache on disk gives a cold run's bits, and is never more than a cache."""

import errno
import json
import os
import random
import stat
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import tiny_loras
from helpers import (
    INSTRUCTION_SETS,
    PLAIN,
    greedy,
    is_idle,
    random_prompts,
    replies,
    reply,
    wait_until,
)
from microengine import Engine, InvalidInputError
from microengine.disk_cache import folder as cache_folder
from serving import GREEDY, serving

(PROMPT,) = random_prompts([400])
PARAMS = greedy(20, logprobs=2)


def entries(folder):
    return sorted(folder.glob("*-????????.safetensors"))


def size_of(folder):
    return sum(path.stat().st_size for path in entries(folder))


def run(model, folder, prompt=PROMPT, params=PARAMS, **options):
    """Returns a new engine's reply, and how many of its tokens came from the disk."""
    with Engine(model, prefix_cache_dir=folder, **options) as engine:
        output = reply(engine, prompt, params)
        assert is_idle(engine)
        return output, engine.stats()["disk_cache"]["hit_tokens"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_next", {"speculation": "mtp", "num_speculative_tokens": 2}),
        ("gemma3", {}),
        ("deepseek_v3", {}),
        *((name, {}) for name in ("gemma4_edge", "lfm3", "nemotron_h", "qwen4_exp")),
        pytest.param("qwen3_next", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_restart_on_other_kernels_gives_a_cold_runs_bits(family, tmp_path, name, options):
    model = family(name, torch.bfloat16)
    options = options | {"max_model_len": 512}
    cold, hits = run(model, tmp_path, cpu_kernels=INSTRUCTION_SETS[0], num_threads=2, **options)
    assert hits == 0
    for kernels in INSTRUCTION_SETS[-2:]:
        output, hits = run(model, tmp_path, cpu_kernels=kernels, num_threads=1, **options)
        assert output == cold and hits > 0.9 * len(PROMPT)

    next_turn = [*PROMPT, *cold.token_ids, 1, 2, 3]
    output, hits = run(model, tmp_path, next_turn, **options)
    assert hits == 416 and output == run(model, tmp_path / "new", next_turn, **options)[0]


def test_a_draft_head_drafts_as_well_after_a_restart(family, tmp_path):
    counts = []
    for _ in range(2):
        options = {"speculation": "mtp", "num_speculative_tokens": 2, "max_model_len": 512}
        with Engine(family("deepseek_v3"), prefix_cache_dir=tmp_path, **options) as engine:
            reply(engine, PROMPT, greedy(60, allowed_token_ids=range(3)))
            counts.append([engine.stats()[name] for name in ("draft_tokens", "accepted_tokens")])
    assert counts[0] == counts[1] and counts[0][1]


def test_whatever_changes_the_bits_never_hits(tiny, tmp_path):
    model = tiny(dtype=torch.bfloat16)
    run(model, tmp_path)
    assert run(model, tmp_path)[1] == 384
    assert run(tiny("qwen2", torch.bfloat16), tmp_path)[1] == 0
    assert run(model, tmp_path, params=PARAMS.replace(cache_salt="s"))[1] == 0
    for options in ({"dtype": "float32"}, {"quantization": "int8"}, {"cpu_kernels": "reference"}):
        assert run(model, tmp_path, **options)[1] == 0


def test_an_adapter_hits_only_its_own_entries(tiny, tmp_path):
    run(tiny(), tmp_path / "cache")
    adapter = tiny_loras.save(tiny(), tmp_path / "adapter")
    assert [run(adapter, tmp_path / "cache")[1] for _ in range(2)] == [0, 384]


def test_updated_weights_have_entries_of_their_own(tiny, tmp_path):
    update = {"model.norm.weight": torch.full([64], 2.0)}
    before, _ = run(tiny(), tmp_path)
    results = []
    for _ in range(2):
        with Engine(tiny(), prefix_cache_dir=tmp_path) as engine:
            engine.update_weights(update)
            output = reply(engine, PROMPT, PARAMS)
            results.append((output, engine.stats()["disk_cache"]["hit_tokens"]))
    assert results == [(output, 0), (output, 384)] and output != before
    assert run(tiny(), tmp_path) == (before, 384)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "gemma3"])
def test_sessions_that_evict_each_other_compute_each_token_about_once(family, tmp_path, name):
    sessions = random_prompts([100] * 8)
    options = {"num_kv_blocks": 24, "max_model_len": 192}
    with (
        Engine(family(name), prefix_cache_dir=tmp_path, **options) as engine,
        Engine(family(name), **PLAIN) as plain,
    ):
        num_old = 0
        for turn in range(3):
            outputs = replies(engine, sessions, greedy(8, logprobs=1))
            assert outputs == replies(plain, sessions, greedy(8, logprobs=1))
            assert engine.stats()["cached_tokens"] >= num_old
            num_old += sum(len(session) - 24 for session in sessions)  # a block, and a margin
            sessions = [
                [*session, *output.token_ids, *[turn] * 12]
                for session, output in zip(sessions, outputs, strict=True)
            ]


def test_the_choices_of_a_prompt_share_one_load(tiny, tmp_path):
    run(tiny(), tmp_path)
    with Engine(tiny(), prefix_cache_dir=tmp_path) as engine:
        engine.generate([PROMPT], PARAMS.replace(n=4))
        assert engine.stats()["disk_cache"]["read_bytes"] < size_of(tmp_path)
        assert engine.stats()["cached_tokens"] == 4 * 384


def damage(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1
    path.write_bytes(rng.choice([data, data, data[: len(data) // 2], data + b"x"]))


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "gemma3"])
def test_a_damaged_entry_is_a_miss_and_is_written_again(family, tmp_path, name):
    cold, _ = run(family(name), tmp_path)
    rng = random.Random(0)
    for _ in range(3):
        first, second, *others = rng.sample(entries(tmp_path), 5)
        first.write_bytes(second.read_bytes())
        for path in (*others, tmp_path / "microengine-total"):
            damage(path, rng)
        assert run(family(name), tmp_path)[0] == cold
    assert [run(family(name), tmp_path) for _ in range(4)][-1] == (cold, 384)


def test_the_files_are_private_safetensors_and_the_oldest_go_first(tiny, tmp_path):
    folder = tmp_path / "cache"
    first, second, third = random_prompts([160] * 3)
    run(tiny(), folder, first)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert load_file(entries(folder)[0]).keys() == {"content", "crc32"}

    limit = {"prefix_cache_max_bytes": int(2.6 * size_of(folder))}
    foreign = [folder / name for name in ("notes.txt", f"{'a' * 64}-12345678.safetensors")]
    for path in foreign:
        path.touch()
        os.utime(path, (0, 0))
    for prompt in (second, first, third):
        run(tiny(), folder, prompt, **limit)
    assert size_of(folder) <= limit["prefix_cache_max_bytes"]
    assert run(tiny(), folder, first)[1] == 144
    assert 0 < run(tiny(), folder, second)[1] < 144  # it has lost its ending

    with Engine(tiny(), prefix_cache_dir=folder) as engine:
        reply(engine, PROMPT, PARAMS)
        engine.reset_prefix_cache()
        assert set(folder.iterdir()) == {*foreign, folder / "microengine-total"}
        before = engine.stats()["cached_tokens"]
        reply(engine, PROMPT, PARAMS)
        assert engine.stats()["cached_tokens"] == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_only_speed(tiny, tmp_path, monkeypatch, caplog, code):
    cold, _ = run(tiny(), tmp_path / "whole")
    run(tiny(), tmp_path, PROMPT[:200])

    def refuse(path, flags):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache_folder, "_for_owner", refuse)
    assert run(tiny(), tmp_path) == (cold, 192)
    assert caplog.text.count(os.strerror(code)) == 1


def test_a_folder_that_cannot_serve_is_refused(tiny):
    with pytest.raises(InvalidInputError, match="is not a folder"):
        Engine(tiny(), prefix_cache_dir=tiny() / "config.json")
    with pytest.raises(InvalidInputError, match="needs prefix caching"):
        Engine(tiny(), prefix_cache_dir="cache", enable_prefix_caching=False)


def test_a_server_reports_its_hits(tiny, tmp_path):
    for _ in range(2):
        with serving(tiny(), {"prefix_cache_dir": str(tmp_path)}) as server:
            usage = server.client.completions.create(prompt=PROMPT[:99], **GREEDY).usage
            metrics = server.http.get("/metrics").text
    assert usage.prompt_tokens_details.cached_tokens == 96
    assert 'microengine:disk_cache_hit_tokens_total{model_name="tiny"} 96' in metrics


@pytest.mark.slow
def test_sigterm_ends_a_job_after_its_writes(tiny, tmp_path):
    source, output, cache = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "cache"
    prompts = random_prompts([400] * 3000)
    source.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    flags = [
        "--input",
        source,
        "--output",
        output,
        "--prefix-cache-dir",
        cache,
        "--max-tokens",
        "1",
    ]
    with subprocess.Popen([sys.executable, "-m", "microengine", "generate", tiny(), *flags]) as job:
        wait_until(lambda: output.exists() and output.stat().st_size)
        job.terminate()
        assert job.wait() == 143
    assert run(tiny(), cache, prompts[len(output.read_text().splitlines()) - 1])[1] == 384


WRITERS = """
import os, random, signal, sys, time
from microengine import Engine, SamplingParams
from transformers import LlamaConfig, Qwen2Tokenizer
model, folder, limit = sys.argv[1:]

def write(seed):
    rng = random.Random(seed)
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=1)
    options = {"num_threads": 1, "max_model_len": 256, "num_kv_blocks": 16}
    plain = Engine(model, enable_prefix_caching=False, **options)
    engine = Engine(model, prefix_cache_dir=folder, prefix_cache_max_bytes=int(limit), **options)
    while True:
        prompt = [random.Random(rng.randrange(9)).choices(range(256), k=200)]
        is_right = engine.generate(prompt, params) == plain.generate(prompt, params)
        os.write(1, b"%d %d\\n" % (is_right, engine.stats()["disk_cache"]["hit_tokens"]))

for line in sys.stdin:
    if not (child := os.fork()):
        write(line)
    time.sleep(float(line))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
"""


@pytest.mark.slow
def test_two_processes_that_are_killed_among_damaged_files(tiny, tmp_path):
    limit = 300_000
    rng = random.Random(0)
    cache = tmp_path / "cache"
    log = tmp_path / "log"
    command = [sys.executable, "-c", WRITERS, tiny(), cache, str(limit)]
    with log.open("ab") as output:
        writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output) for _ in "ab"]
    for writer in writers:
        writer.stdin.write(b"".join(b"%f\n" % rng.uniform(1, 2) for _ in range(10)))
        writer.stdin.close()
    while any(writer.poll() is None for writer in writers):
        time.sleep(0.1)
        if files := entries(cache):
            with cache_folder.CacheFolder(cache, limit)._locked():
                try:
                    assert size_of(cache) <= limit
                    with rng.choice(files).open("r+b") as file:
                        file.seek(rng.randrange(2000))
                        file.write(b"?")
                except FileNotFoundError:  # a reader has removed a damaged one
                    continue
    verdicts, hits = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert set(verdicts) == {"1"} and max(map(int, hits)) > 0
    assert [writer.returncode for writer in writers] == [0, 0]
