"""Tensor parallelism on CPU ranks, against one rank."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import tiny_gguf
import tiny_schemes
from helpers import descendants, greedy, random_prompts, replies, reply, wait_until
from microengine import Engine, InvalidInputError, ModelLoadError, SamplingParams
from on_ranks import run_case
from serving import GREEDY, serving

DRAFTS, MTP = {"num_speculative_tokens": 3}, {"num_speculative_tokens": 2, "speculation": "mtp"}
OTHERS = ["mixtral", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "gemma2", "gemma4", "gpt_oss"]
OTHERS += ["phi3", "granite4_moe", "glm4_moe", "ministral3", "gemma4_edge", "lfm3", "lfm2_biased"]


@pytest.fixture(scope="module")
def cases(tiny, family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    wide = tiny(hidden_size=256, intermediate_size=768)
    k_types = tiny_gguf.write(wide, folder / "k.gguf", ["Q4_K", "Q6_K", "Q5_K", "Q4_K"])
    hybrid = tiny_gguf.write(family("qwen3_5_moe"), folder / "hybrid.gguf", ["Q4_0", "MXFP4"])
    awq = tiny_schemes.rewrite(tiny(), folder / "awq", tiny_schemes.as_awq, tiny_schemes.AWQ)
    # The C++ kernels round each rank's inputs by themselves, which is not what is tested here.
    unrounded = DRAFTS | {"cpu_kernels": "reference"}
    odd = tiny("odd_sizes", num_attention_heads=4, hidden_size=76, tie_word_embeddings=True)
    listed = {
        "llama": (tiny(), DRAFTS, {}),
        "llama, padded": (tiny(), DRAFTS, {"padded": True}),
        "llama, padded and overlapped": (
            tiny(),
            {"speculation": "off"},
            {"padded": True, "overlapped": True},
        ),
        "llama, overlapped with drafts": (tiny(), DRAFTS, {"padded": True, "overlapped": True}),
        "llama, on the references": (tiny(), DRAFTS | {"cpu_kernels": "reference"}, {}),
        "llama, with a draft model": (tiny(), DRAFTS | {"draft_model": str(tiny("mistral"))}, {}),
        "biased and tied, at odd sizes": (odd, DRAFTS, {}),
        "K types": (k_types, unrounded, {}),
        "a hybrid from GGUF": (hybrid, unrounded | MTP, {}),
        "AWQ": (awq, unrounded, {}),
        "qwen3_next": (family("qwen3_next"), DRAFTS, {}),
        "qwen3_next, overlapped": (family("qwen3_next"), DRAFTS, {"overlapped": True}),
        "gemma3, padded and overlapped": (
            family("gemma3"),
            DRAFTS,
            {"padded": True, "overlapped": True},
        ),
        "qwen3_next, with its MTP head": (family("qwen3_next"), MTP, {}),
    } | {name: (family(name), DRAFTS, {}) for name in OTHERS}
    return {name: (str(model), *rest) for name, (model, *rest) in listed.items()}


@pytest.fixture(scope="module")
def alone(cases):
    return {name: run_case(model, options) for name, (model, options, _) in cases.items()}


def torchrun(folder, nodes, ranks_each):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={nodes}",
        f"--nproc-per-node={ranks_each}",
    ]
    script, environment = (
        [Path(__file__).parents[1] / "support/on_ranks.py", folder],
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    agents = [
        subprocess.Popen([*command, f"--node-rank={n}", *place, *script], env=environment)
        for n in range(nodes)
    ]
    try:
        assert [agent.wait(600) for agent in agents] == [0] * nodes
    finally:
        for agent in agents:
            agent.terminate()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(nodes * ranks_each)]


@pytest.fixture(
    scope="module",
    params=[(2, 1), pytest.param((1, 4), marks=pytest.mark.slow)],
    ids=["2 ranks on 2 nodes", "4 ranks"],
)
def ranks(request, cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "cases.json").write_text(json.dumps(cases))
    return torchrun(folder, *request.param)


def logprobs(result):
    return [
        entry["logprob"]
        for each in result["replies"]
        for entry in each["logprobs"] + (each["prompt_logprobs"] or [])[1:]
    ]


def test_ranks_give_one_ranks_tokens_and_logprobs(ranks, alone):
    for name, result in ranks[0].items():
        tokens = [[each["token_ids"] for each in run["replies"]] for run in (result, alone[name])]
        assert tokens[0] == tokens[1] and {len(each) for each in tokens[0]} == {10}, name
        assert logprobs(result) == pytest.approx(logprobs(alone[name]), abs=1e-4), name
        assert result["stats"]["steps"]["CHUNKED_PREFILL"], name
        assert result["stats"]["cached_tokens"], name
    assert all(
        result["stats"]["draft_tokens"]
        for name, result in ranks[0].items()
        if name.startswith(("llama, w", "qwen3_next"))
    )
    assert ranks[0]["llama"]["stats"]["draft_tokens"]


@pytest.mark.parametrize("name", ["llama, padded", "llama, padded and overlapped"])
def test_every_rank_takes_the_padded_path(ranks, name):
    steps = ranks[0][name]["stats"]["steps"]
    assert {rank[name]["replays"] for rank in ranks} == {sum(steps.values())} != {0}


@pytest.mark.parametrize("name", ["llama", "qwen3_next", "qwen3_next, with its MTP head", *OTHERS])
def test_each_rank_keeps_only_its_share_of_the_weights(ranks, alone, name):
    """Norms and routers are whole on each, and four ranks share two KV heads."""
    assert all(
        1 <= rank[name]["weights"] * len(ranks) / alone[name]["weights"] < 1.4 for rank in ranks
    )


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(tiny, family):
    with pytest.raises(InvalidInputError, match=r"the sizes that do are 1, 2, 3, 6, 12$"):
        Engine(
            tiny(num_attention_heads=12, num_key_value_heads=6, hidden_size=48),
            tensor_parallel_size=4,
        )
    with pytest.raises(InvalidInputError, match=r"gpt2.*cannot be split"):
        Engine(family("gpt2"), tensor_parallel_size=2)
    with pytest.raises(InvalidInputError, match=r"olmo2.*cannot be split.*q_norm and k_norm"):
        Engine(family("olmo2"), tensor_parallel_size=2)


def workers(process=None):
    return sorted(
        descendants("microengine.distributed", process),
        key=lambda each: (each.create_time(), each.pid),
    )


def listening(*processes):
    return {
        each.laddr
        for process in processes
        for each in process.net_connections()
        if each.status == "LISTEN"
    }


def test_a_rank_that_cannot_start_is_reported(tiny, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(ModelLoadError, match="rank 1 failed: status 1"):
        Engine(tiny(), tensor_parallel_size=2)


@pytest.mark.slow
def test_four_ranks_are_exact_and_private_and_all_end_when_one_is_killed(tiny):
    earlier = listening(psutil.Process())
    with Engine(
        tiny(dtype=torch.bfloat16), tensor_parallel_size=4, enable_prefix_caching=False
    ) as engine:
        prompts, params = (
            random_prompts([40, 3, 17]),
            SamplingParams(seed=1, max_tokens=8, logprobs=3),
        )
        assert replies(engine, prompts, params) == [
            reply(engine, prompt, params) for prompt in prompts
        ]
        others = workers()
        assert len(others) == 3 and {
            ip for ip, _ in listening(psutil.Process(), *others) - earlier
        } == {"127.0.0.1"}

        stream = engine.stream([1], greedy(2000))
        next(stream)
        others[1].kill()
        killed, (*_, last) = time.monotonic(), stream
        assert (last.finish_reason, last.error) == (
            "error",
            "tensor-parallel rank 2 was killed by signal 9",
        )
        assert not psutil.wait_procs(others, timeout=5)[1] and time.monotonic() - killed < 10
        with pytest.raises(RuntimeError, match="rank 2 was killed"):
            engine.generate([1])


def test_an_idle_server_that_loses_a_rank_is_unhealthy(tiny):
    with serving(tiny(), {"tensor_parallel_size": 2}) as server:
        assert server.client.completions.create(prompt="a", **GREEDY).choices[0].finish_reason
        workers()[0].kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_death_ends_the_other_ranks(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import microengine\n"
        f"engine = microengine.Engine({str(tiny())!r}, tensor_parallel_size=2)\n"
        "print(engine.generate('a')[0].outputs[0].error, flush=True)\n"
        "while True: engine.generate('a')\n"
    )
    with psutil.Popen([sys.executable, script], stdout=subprocess.PIPE) as first:
        line, others = first.stdout.readline(), workers(first)
        first.kill()
    assert line == b"None\n" and len(others) == 1
    _, left = psutil.wait_procs(others, timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
