"""Splits a model over CPU ranks, and measures each one's memory and what a decode step sends."""

import argparse
from unittest import mock

import psutil

from bench.support.stepping import submit
from microengine import Engine
from microengine.bench.workloads import Workload
from microengine.config import DEFAULT_MODEL
from microengine.distributed.group import Group

STEPS_PAST_THE_PROMPTS = 12


def report_memory() -> None:
    """Prints the resident size of this process, which is rank 0, and of the ranks it started."""
    leader = psutil.Process()
    for rank, process in enumerate([leader, *leader.children()]):
        print(f"rank {rank}: {process.memory_info().rss / 1e6:.0f} MB resident")


def report_traffic(engine: Engine, requests: int) -> None:
    """Prints what the ranks send each other in one decode step of this many requests."""
    core = engine.internals.core
    workload = Workload(lengths=[(128, 32)] * requests, sampling={})
    prompts = workload.prompts(engine.vocab_size, repeat=0)
    for prompt, params in zip(prompts, workload.params(), strict=True):
        submit(engine, prompt, params)
    for _ in range(STEPS_PAST_THE_PROMPTS):
        core.step()

    with (
        mock.patch.object(
            Group, "broadcast_bytes", autospec=True, side_effect=Group.broadcast_bytes
        ) as share,
        mock.patch.object(
            Group, "all_gather", autospec=True, side_effect=Group.all_gather
        ) as gather,
    ):
        core.step()

    # Each call's first argument is the group itself. The last gather is of the logits.
    plan_bytes = len(share.call_args.args[1])
    *sums, logits = (call.args[1].numel() for call in gather.call_args_list)
    print(
        f"{requests} requests: a plan of {plan_bytes} bytes, "
        f"{len(sums)} sums of {sums[0]} values, {logits} logits"
    )

    while core.step():  # until the requests have finished
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--ranks", type=int, default=3)
    arguments = parser.parse_args()

    with Engine(
        arguments.model, tensor_parallel_size=arguments.ranks, device="cpu", speculation="off"
    ) as engine:
        report_memory()
        for requests in (1, 32):
            report_traffic(engine, requests)


if __name__ == "__main__":
    main()
