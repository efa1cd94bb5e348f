"""Splits a model over CPU ranks, and measures each one's memory and what a decode step sends."""

import argparse
from unittest import mock

import psutil

from microengine import Engine
from microengine.bench.workloads import Workload
from microengine.config import DEFAULT_MODEL
from microengine.distributed.group import Group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--ranks", type=int, default=3)
    arguments = parser.parse_args()

    with Engine(
        arguments.model, tensor_parallel_size=arguments.ranks, device="cpu", speculation="off"
    ) as engine:
        for rank, process in enumerate([psutil.Process(), *psutil.Process().children()]):
            print(f"rank {rank}: {process.memory_info().rss / 1e6:.0f} MB resident")
        for count in (1, 32):
            workload, core = Workload([(128, 32)] * count, {}), engine._core
            for prompt, params in zip(
                workload.prompts(engine.vocab_size, 0), workload.params(), strict=True
            ):
                core.submit(core.inputs.requests(prompt, params)[0], lambda delta: None)
            for _ in range(12):  # past the prompts
                core.step()
            with (
                mock.patch.object(Group, "share", autospec=True, side_effect=Group.share) as share,
                mock.patch.object(
                    Group, "gather", autospec=True, side_effect=Group.gather
                ) as gather,
            ):
                core.step()
            *sums, logits = (call.args[1].numel() for call in gather.call_args_list)
            plan = len(share.call_args.args[1])
            print(
                f"{count} requests: a plan of {plan} bytes, {len(sums)} sums of {sums[0]} values, {logits} logits"
            )
            while core.step():
                pass


if __name__ == "__main__":
    main()
