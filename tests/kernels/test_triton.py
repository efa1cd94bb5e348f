"""The Triton kernels against their references: in the interpreter, and with `--gpu` on a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import PLAIN, greedy, random_prompts, replies
from microengine import Engine, SamplingParams
from microengine_kernels import Norm
from triton_cases import REFERENCE, assert_close, batch_of

pytest.importorskip("triton")


@pytest.mark.parametrize(("width", "inner"), [(75, 101), (64, 1500)])
def test_add_norm_and_silu_gate(subject, width, inner):
    x = torch.randn(5, width)
    weight = torch.rand(width) + 0.5
    bias = torch.randn(2 * inner)
    gate = torch.randn(inner, width) / width**0.5
    up = torch.randn(inner, width) / width**0.5
    down = torch.randn(width, inner) / inner**0.5

    def run(backend, dtype):
        norm = Norm(weight.to(backend.device), 1e-5)
        first = backend.pack([gate.to(dtype), up.to(dtype)], bias, gated=True)
        second = backend.pack([down.to(dtype)])

        def forward(ops):
            hidden = ops.embed(backend.pack([x]))
            for _ in range(2):
                hidden = ops.linear(ops.linear(hidden, first, norm=norm), second, add_to=hidden)
            return hidden

        return backend.compile(forward)(batch_of([([0], 0, 5, 5)], 16, backend.device)).cpu()

    backend, dtype = subject
    assert_close(run(backend, dtype), run(REFERENCE, torch.float32), dtype)


@pytest.mark.parametrize("family", ["odd_sizes", "qwen3"])
def test_a_tiny_model_generates_the_cpus_tokens(tiny, request, family):
    prompts = [[1, 2, 3] * 4, *random_prompts([5])]
    params = [
        greedy(5, allowed_token_ids=[1, 2, 3]),
        SamplingParams(max_tokens=5, seed=1, top_p=0.9, frequency_penalty=1),
    ]
    expected = replies(Engine(tiny(family), dtype="float32", **PLAIN), prompts, params)
    request.getfixturevalue("interpreted_triton")
    options = {"dtype": "float32", "max_num_batched_tokens": 8, "num_speculative_tokens": 2}
    with Engine(tiny(family), **options) as engine:
        assert engine._core.worker.model.backend.name == "triton"
        assert replies(engine, prompts, params) == expected
        assert engine.stats()["steps"]["SPEC_DECODE"]


@pytest.mark.parametrize(("capability", "shared_memory"), [(80, 99 * 1024), (90, 227 * 1024)])
def test_the_kernels_compile_once_for_real_cards(tmp_path, capability, shared_memory):
    """Consumer cards of the sm_80 family have 99 KiB."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "support/triton_compilation.py"
    command = [sys.executable, script, str(capability)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert len(report["at first"]) == 7
    assert report["at other sizes"] == report["at first"]
    assert 0 < report["shared memory"] <= shared_memory
