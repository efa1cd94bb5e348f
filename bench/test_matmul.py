"""The packed matmul on each instruction set beside torch's, for tuning: `pytest bench`."""

import pytest
import torch

from microengine.scheduler.plan import Span
from microengine.scheduler.sequence import Sequence
from microengine.worker.batch_builder import build_batch
from microengine.worker.host import usable_cores
from microengine_kernels import CpuKernels, available_instruction_sets, select_backend

WIDTH, LAYERS = 1024, 64  # 128 MiB, so that the weights come from memory as a model's do
CPU = torch.device("cpu")


@pytest.mark.parametrize("kernels", [*available_instruction_sets(), "reference"])
@pytest.mark.parametrize("rows", [1, 32, 256])
def test_a_chain_of_matmuls(benchmark, rows, kernels):
    backend = select_backend(
        CPU, None if kernels == "reference" else CpuKernels(kernels, usable_cores())
    )
    x = torch.randn(1, WIDTH).bfloat16()
    table, matrices = (
        backend.pack([x]),
        [backend.pack([torch.eye(WIDTH).bfloat16()]) for _ in range(LAYERS)],
    )
    sequence = Sequence([0] * rows, rows + 1)
    sequence.blocks = [0]

    def forward(ops):
        hidden = ops.embed(table)
        for matrix in matrices:
            hidden = ops.linear(hidden, matrix)
        return hidden

    benchmark.group = f"{rows} rows"
    result = benchmark(
        backend.compile(forward), build_batch([Span(sequence, 0, rows, rows)], rows, CPU)
    )
    torch.testing.assert_close(
        result, x.float().expand(rows, -1), atol=1e-2, rtol=0
    )  # avx512_vnni rounds each time
