"""Runs the `batch` workload on a model that takes the adapter, beside transformers' two ways of batching."""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

from microengine import Engine
from microengine.cli.bench import tokens_per_second
from microengine.cli.workloads import WORKLOADS

WORKLOAD = WORKLOADS["batch"]


def generation_config() -> Any:
    return transformers.GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0, **WORKLOAD.sampling)


def padded_batch(model: Any, prompts: list[list[int]]) -> None:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    config = generation_config()
    config.max_new_tokens = max(output for _, output in WORKLOAD.lengths)
    model.generate(ids, generation_config=config, attention_mask=mask)


def continuous_batching(model: Any, prompts: list[list[int]]) -> None:
    limits = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    with model.continuous_batching_context_manager(generation_config(), continuous_batching_config=limits) as manager:
        for prompt, (_, output) in zip(prompts, WORKLOAD.lengths, strict=True):
            manager.add_request(prompt, max_new_tokens=output)
        assert sum(len(manager.get_result(timeout=600).generated_tokens) for _ in prompts) == WORKLOAD.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    engine = Engine(arguments.model)
    tokens_per_second(engine, WORKLOAD, repeat=0)
    runs: dict[str, list[float]] = {"microengine": [], "padded_batch": [], "continuous_batching": []}
    for repeat in range(1, 1 + arguments.repeats):
        runs["microengine"].append(tokens_per_second(engine, WORKLOAD, repeat))
        for way in (padded_batch, continuous_batching):
            model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
            started = time.perf_counter()
            way(model, WORKLOAD.prompts(engine.vocab_size, repeat))
            runs[way.__name__].append(WORKLOAD.tokens / (time.perf_counter() - started))
    ours, *theirs = medians = [statistics.median(speeds) for speeds in runs.values()]
    print(", ".join(f"{name} {speed:.0f}" for name, speed in zip(runs, medians, strict=True)), "tokens/s")
    print(f"{ours / max(theirs):.1f}x transformers' best")


if __name__ == "__main__":
    main()
