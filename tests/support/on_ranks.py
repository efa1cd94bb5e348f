"""Runs on every rank under torchrun.

`on_ranks.py FOLDER` reads FOLDER/cases.json, and writes FOLDER/RANK.json.
"""

import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import msgspec

from helpers import greedy, replies
from microengine import Engine
from microengine.diagnostics import self_check
from microengine_kernels import cuda
from microengine_kernels.cpu.backend import CpuBackend

PROMPTS = [
    random.Random(length).choices([1, 70, 140, 255], k=length) for length in (9, 30, 1, 17, 5)
]


def run_case(model, options, padded=False, overlapped=False):
    """Runs a case, and counts this rank's weights and its replays of a stand-in for a graph."""
    result = {"weights": 0, "replays": 0}
    pack = CpuBackend.pack

    def counted_pack(self, weights, *args, **kwargs):
        result["weights"] += sum(weight.shape.numel() for weight in weights)
        return pack(self, weights, *args, **kwargs)

    def record(work):
        def replay():
            result["replays"] += 1
            work()

        return replay

    def check_graphs(runner, check=self_check.graph_fault):
        fault = check(runner)
        result["replays"] = 0
        return fault

    with (
        mock.patch.object(self_check, "graph_fault", check_graphs),
        mock.patch.object(CpuBackend, "pack", counted_pack),
        mock.patch.object(cuda, "graph_recorder", lambda device: record if padded else None),
    ):
        try:
            engine = Engine(
                model, dtype="float32", max_num_batched_tokens=11, max_model_len=64, **options
            )
        except SystemExit:  # a rank other than 0, once the engine has closed
            return result
    with engine:
        engine.internals.core.overlaps = overlapped
        outputs = replies(engine, PROMPTS, greedy(10, logprobs=0, prompt_logprobs=0))
        outputs += replies(engine, PROMPTS[1:2], greedy(10, logprobs=0))  # from the prefix cache
        return result | {"replies": msgspec.to_builtins(outputs), "stats": engine.stats()}


if __name__ == "__main__":
    folder, size = Path(sys.argv[1]), {"tensor_parallel_size": int(os.environ["WORLD_SIZE"])}
    cases = json.loads((folder / "cases.json").read_text())
    results = {
        name: run_case(model, options | size, **mode)
        for name, (model, options, mode) in cases.items()
    }
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
