"""One request's failure, grammar or size is its own."""

import asyncio
import concurrent.futures
import subprocess
import sys
import threading
import tracemalloc

import pytest

from helpers import REAL_MODEL, count_steps, greedy, is_idle, replies, reply, submit
from microengine import LLM, AsyncEngine, Engine, SamplingParams
from microengine.chat.reply import ReplyReader
from microengine.structured_output.compiler import GrammarCompiler
from microengine.structured_output.matching import MatcherState
from microengine.text.stop_strings import StopStrings
from serving import HI

LETTERS = SamplingParams(structured_outputs={"regex": "[a-z]{6}"}, seed=0)
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits address space")


@pytest.mark.parametrize("owner", [StopStrings, ReplyReader])
def test_an_error_in_detokenising_or_parsing_fails_one_request(engine, monkeypatch, owner):
    (expected,) = engine.chat(HI, greedy(9))
    push, victims = owner.push, []

    def fail_the_first(self, *arguments, **options):
        victims.append(self)
        if self is victims[0]:
            raise ValueError("injected")
        return push(self, *arguments, **options)

    monkeypatch.setattr(owner, "push", fail_the_first)
    failed, other = engine.chat([HI, HI], greedy(9))
    assert failed.outputs[0].error == "ValueError: injected"
    assert other == expected and is_idle(engine)


def test_a_hook_that_calls_the_engine_gets_an_error(engine):
    params = greedy(3, logits_processors=[lambda ids, logits: engine.generate("a")])
    assert "from within its own step" in reply(engine, "abc", params).error
    assert reply(engine, "abc", greedy(3)).finish_reason == "length"


def test_a_hook_that_calls_an_async_engine_gets_an_error(tiny):
    def hook(ids, logits):
        asyncio.run(engine.generate("a"))

    async def main():
        async with engine:
            return await engine.generate("abc", greedy(3, logits_processors=[hook]))

    engine = AsyncEngine(tiny())
    assert "from within its own step" in asyncio.run(main())[0].outputs[0].error


def test_the_prompts_of_an_llm_call_share_one_grammar(tiny, monkeypatch):
    compile_grammar, compiled = GrammarCompiler.compile, []

    def counted(*arguments, **options):
        compiled.append(None)
        return compile_grammar(*arguments, **options)

    monkeypatch.setattr(GrammarCompiler, "compile", counted)
    llm = LLM(str(tiny()))
    before = threading.active_count()
    results = llm.generate(["a"] * 200, LETTERS.replace(seed=None), use_tqdm=False)
    assert [len(result.outputs[0].text) for result in results] == [6] * 200
    assert len(compiled) == 1 and threading.active_count() - before <= 16


def test_a_slow_first_mask_makes_one_step_wait_and_no_more(tiny, monkeypatch):
    may_end, masks = threading.Event(), MatcherState.masks
    wait, waits = concurrent.futures.wait, []
    monkeypatch.setattr(MatcherState, "masks", lambda *given: may_end.wait(60) and masks(*given))
    monkeypatch.setattr(concurrent.futures, "wait", lambda *given: waits.append(wait(*given)))
    with Engine(tiny(), speculation="off") as engine:
        (slow,) = submit(engine, [1], LETTERS)
        reply(engine, "abc", greedy(40))
        assert (len(waits), count_steps(engine), slow.finished) == (1, 40, False)
        may_end.set()
        engine.internals.core.run_until(lambda: slow.finished)
        assert slow.error is None


def test_the_choices_of_a_long_prompt_take_little_memory_to_draft_for(tiny):
    prompt = [index * index % 251 for index in range(20_000)]
    model = tiny(max_position_embeddings=20_100)
    with Engine(model, num_speculative_tokens=2) as engine:
        reply(engine, prompt, greedy(1))
        tracemalloc.start()
        replies(engine, [prompt], greedy(3, n=128))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert engine.stats()["draft_tokens"] > 0
    assert peak < 64 << 20


MANY_GRAMMARS = """
import asyncio, resource, sys, psutil
from microengine import AsyncEngine, SamplingParams

async def main():
    def call(length):
        params = SamplingParams(structured_outputs={"regex": "[a-z]{%d}" % length}, max_tokens=200)
        return engine.generate("a", params)

    async with AsyncEngine(sys.argv[1]) as engine:
        await call(3)
        limit = psutil.Process().memory_info().vms + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        results = await asyncio.gather(*map(call, range(1, 91)))
    print(*(len(result.outputs[0].text) for (result,) in results))

asyncio.run(main())
"""


@ON_LINUX
def test_many_grammars_need_little_address_space(tiny):
    lengths = subprocess.check_output([sys.executable, "-c", MANY_GRAMMARS, tiny()], timeout=120)
    assert list(map(int, lengths.split())) == list(range(1, 91))


def with_little_address_space(*arguments):
    command = [
        "sh",
        "-c",
        'ulimit -v 3000000; exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "microengine",
    ]
    return subprocess.run([*command, *arguments], input="Hi\n", capture_output=True, text=True)


@ON_LINUX
@pytest.mark.slow
def test_the_default_model_runs_in_3_gb_of_address_space():
    result = with_little_address_space("chat", REAL_MODEL, "--max-tokens", "5")
    assert result.returncode == 0 and result.stdout.strip(), result.stderr


@ON_LINUX
@pytest.mark.slow
def test_a_file_larger_than_memory_is_one_line_and_exit_2(tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    with source.open("wb") as file:
        file.write(b'{"prompt": "a')
        file.truncate(4 << 30)
    flags = ["--input", source, "--output", tmp_path / "out.jsonl"]
    result = with_little_address_space("generate", tiny(), *flags)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("microengine: ")
