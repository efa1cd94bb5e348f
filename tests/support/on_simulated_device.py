"""Runs each model on the "sim" device and on the CPU, and prints JSON for test_metadata.py."""

import dataclasses
import json
import sys

import simulated_device
from helpers import count_steps, greedy, random_prompts, replies, submit
from microengine import Engine, SamplingParams
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence

PROMPTS = random_prompts([21, 3, 9, 5])
PARAMS = [
    greedy(14),
    greedy(14, repetition_penalty=1.5, frequency_penalty=1, logprobs=2),
    SamplingParams(max_tokens=14, seed=1, top_k=20, top_p=0.9),
    greedy(
        14, logit_bias={5: 2}, bad_words=["ab"], min_tokens=3, stop_token_ids=[5], prompt_logprobs=1
    ),
]
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 8, "block_size": 4, "num_kv_blocks": 10}
PLACES = {"cpu": ("cpu", "auto"), "offloaded": ("sim", "cpu"), "sim": ("sim", "model")}


def step_traffic(engine, lengths):
    """What crosses the bus in one step, once every request is decoding."""
    core, params = (
        engine.internals.core,
        greedy(9, repetition_penalty=1.2, frequency_penalty=1, logprobs=2),
    )
    requests = [submit(engine, prompt, params)[0] for prompt in random_prompts(lengths)]
    while not all(len(request.sampling.output) > 1 for request in requests):
        core.step()
    simulated_device.traffic.clear()
    core.step()
    traffic = dict(simulated_device.traffic)
    core.abort(requests)
    return traffic


def traffic_by_state(model, **options):
    """The distinct (uploads, read-backs, waits) of the steps in each attention state."""
    engine = Engine(model, device="sim", sampler_device="model", **OPTIONS, **options)
    core, seen = engine.internals.core, {}
    for prompt in PROMPTS:
        params = greedy(
            9, allowed_token_ids=[1, 2], frequency_penalty=0.1, logprobs=1, prompt_logprobs=1
        )
        submit(engine, prompt, params)
    while core.scheduler.unfinished or not seen:
        before = core.stats()["steps"]
        simulated_device.traffic.clear()
        core.step()
        for state in (
            state for state, count in core.stats()["steps"].items() if count > before[state]
        ):
            seen.setdefault(state, set()).add(
                tuple(simulated_device.traffic[key] for key in ("to_device", "to_host", "sync"))
            )
    return {state: sorted(counts) for state, counts in seen.items()}


def steps_that_wait(model, **options):
    """Counts the steps with drafts, and those that ended with no step left in flight."""
    engine = Engine(
        model, device="sim", sampler_device="model", num_speculative_tokens=3, **OPTIONS | options
    )
    core = engine.internals.core
    params = greedy(20, allowed_token_ids=[1, 2], frequency_penalty=0.1)
    submit(engine, [1, 2, 2, 1], params)
    waits = 0
    simulated_device.traffic.clear()
    while count_steps(engine) < 6:
        core.step()
        waits += core.in_flight is None
    return {
        "drafting steps": engine.stats()["steps"]["SPEC_DECODE"],
        "waits": waits,
        **simulated_device.traffic,
    }


if sys.argv[1] == "mtp":
    print(json.dumps(steps_that_wait(sys.argv[2], speculation="mtp")))
    sys.exit()

for model in sys.argv[1:]:
    report = {}
    for name, (device, sampler_device) in PLACES.items():
        simulated_device.traffic.clear()
        engine = Engine(model, device=device, sampler_device=sampler_device, **OPTIONS)
        report[name] = [output.token_ids for output in replies(engine, PROMPTS, PARAMS)]
    report |= {"stats": engine.stats(), "hidden_syncs": simulated_device.traffic["sync"]}

    sequence = Sequence([1, 2], 4)
    sequence.blocks = [0]
    sequence.window_blocks = [0]
    metadata = engine.internals.core.runner.build_batch([Span(sequence, 0, 2, 2)]).attention
    report["derived_on"] = [
        str(metadata.query_lens.device),
        str(metadata.num_computed_tokens.device),
    ]
    try:
        dataclasses.replace(metadata, seq_lens=metadata.seq_lens_cpu)
    except ValueError as error:
        report["refusal"] = str(error)

    # With 16-bit weights and the default pool, on a device that cannot report its memory.
    for sampler_device in ("auto", "model"):
        engine = Engine(
            model,
            device="sim",
            dtype="bfloat16",
            sampler_device=sampler_device,
            block_size=128,
            max_model_len=256,
            max_num_seqs=8,
        )
        report[f"traffic {sampler_device}"] = [
            step_traffic(engine, each) for each in ([4], [100], [4] * 6)
        ]
        report[f"table {sampler_device}"] = str(
            engine.internals.core.runner.sampler.packer.penalties.tensor.device
        )
    report["overlapped"], report["drafting"] = (
        traffic_by_state(model),
        traffic_by_state(model, num_speculative_tokens=2),
    )
    report["waits"] = steps_that_wait(model)
    report["vocab_size"] = engine.vocab_size
    print(json.dumps(report))
