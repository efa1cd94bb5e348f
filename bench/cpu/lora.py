"""Measures the speed of the `batch` workload with LoRA adapters, as a share of the base model's.

Each adapter changes all seven projections of every layer. The requests take the adapters in turn,
so none of them runs on the base.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from microengine import Engine
from microengine.bench.workloads import WORKLOADS
from microengine.config import DEFAULT_MODEL

WORKLOAD = WORKLOADS["batch"]
UP_DEVIATION = 0.01  # about that of a trained adapter, so the sampler's work stays as it was


def save_adapters(model: str, count: int, rank: int, folder: Path) -> dict[str, Path]:
    """Has PEFT write random adapters, and returns their folders by name."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    tuned: Any = peft.get_peft_model(base, config)
    folders = {f"adapter-{index}": folder / str(index) for index in range(count)}
    for path in folders.values():
        for name, parameter in tuned.named_parameters():
            if ".lora_B." in name:
                torch.nn.init.normal_(parameter, std=UP_DEVIATION)
        tuned.save_pretrained(path, save_embedding_layers=False)
    return folders


def tokens_per_second(engine: Engine, choices: list[str] | None, repeat: int) -> float:
    prompts = WORKLOAD.prompts(engine.vocab_size, repeat)
    params = WORKLOAD.params()

    started = time.perf_counter()
    results = engine.generate(prompts, params, progress=False, lora_request=choices)
    seconds = time.perf_counter() - started

    assert [len(result.outputs[0].token_ids) for result in results] == WORKLOAD.output_lengths
    return WORKLOAD.tokens / seconds


def compare(engine: Engine, names: list[str], rounds: int) -> None:
    in_turn = list(itertools.islice(itertools.cycle(names), len(WORKLOAD.lengths)))
    sides = {"base": None, "adapters": in_turn}
    for choices in sides.values():  # to warm up
        tokens_per_second(engine, choices, repeat=0)

    ratios = []
    for repeat in range(1, rounds + 1):
        # They take turns to go first, so that a drift in the machine's speed favours neither.
        order = sorted(sides, reverse=repeat % 2 == 1)
        speeds = {side: tokens_per_second(engine, sides[side], repeat) for side in order}
        ratios.append(speeds["adapters"] / speeds["base"])
        print(f"base {speeds['base']:.0f}, adapters {speeds['adapters']:.0f} tokens/s", flush=True)
    print(
        f"{len(names)} adapters keep {statistics.median(ratios):.2f} of the base's speed "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        modules = save_adapters(arguments.model, arguments.adapters, arguments.rank, Path(folder))
        with Engine(arguments.model, speculation="off", lora_modules=modules) as engine:
            compare(engine, list(modules), arguments.rounds)


if __name__ == "__main__":
    main()
