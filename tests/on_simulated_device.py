"""Runs each model given on the "sim" device and on the CPU, and prints a JSON report for test_metadata.py."""

import dataclasses
import json
import sys

import simulated_device
from helpers import greedy, random_prompts, replies
from microengine import Engine, SamplingParams
from microengine.scheduler.plan import Span
from microengine.scheduler.sequence import Sequence

PROMPTS = random_prompts([21, 3, 9, 5])
PARAMS = [
    greedy(14),
    greedy(14, repetition_penalty=1.5, frequency_penalty=1, logprobs=2),
    SamplingParams(max_tokens=14, seed=1, top_k=20, top_p=0.9),
    greedy(14),
]

for model in sys.argv[1:]:
    report = {}
    for device in ("cpu", "sim"):
        engine = Engine(model, device=device, dtype="float32", max_num_batched_tokens=8, block_size=4, num_kv_blocks=14)
        simulated_device.traffic.clear()
        report[device] = [output.token_ids for output in replies(engine, PROMPTS, PARAMS)]
    report |= {"stats": engine.stats(), "hidden_syncs": simulated_device.traffic["sync"]}

    sequence = Sequence([1, 2], 4)
    sequence.blocks = [0]
    metadata = engine._core.runner.build_batch([Span(sequence, 0, 2, 2)]).attention
    report["derived_on"] = [str(metadata.query_lens.device), str(metadata.num_computed_tokens.device)]
    try:
        dataclasses.replace(metadata, seq_lens=metadata.seq_lens_cpu)
    except ValueError as error:
        report["refusal"] = str(error)

    # With the default dtype and pool, on a device that cannot report its memory.
    assert len(replies(Engine(model, device="sim"), PROMPTS[:1], greedy(2))[0].token_ids) == 2
    print(json.dumps(report))
