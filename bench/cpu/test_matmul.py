"""Times the packed matmul on each instruction set beside torch's, for tuning: `pytest bench`."""

import functools

import pytest
import torch

from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.diagnostics.trial import build_batch
from microengine.startup.host import usable_cores
from microengine_kernels import CpuKernels, available_instruction_sets, select_backend

# These make 128 MiB, so that the weights come from memory as a model's do.
WIDTH = 1024
LAYERS = 64

CPU = torch.device("cpu")
TOLERANCE = 1e-2  # avx512_vnni rounds at each layer


def forward(table, matrices, ops):
    hidden = ops.embed(table)
    for matrix in matrices:
        hidden = ops.linear(hidden, matrix)
    return hidden


@pytest.mark.parametrize("kernels", [*available_instruction_sets(), "reference"])
@pytest.mark.parametrize("rows", [1, 32, 256])
def test_a_chain_of_matmuls(benchmark, rows, kernels):
    cpu_kernels = None
    if kernels != "reference":
        cpu_kernels = CpuKernels(kernels, usable_cores())
    backend = select_backend(CPU, cpu_kernels)

    embedding = torch.randn(1, WIDTH).bfloat16()
    table = backend.pack([embedding])
    identities = [backend.pack([torch.eye(WIDTH).bfloat16()]) for _ in range(LAYERS)]
    program = backend.compile(functools.partial(forward, table, identities))

    sequence = Sequence([0] * rows, rows + 1)
    sequence.blocks = [0]
    batch = build_batch([Span(sequence, 0, rows, rows)], rows, CPU)

    benchmark.group = f"{rows} rows"
    result = benchmark(program, batch)
    torch.testing.assert_close(result, embedding.float().expand(rows, -1), atol=TOLERANCE, rtol=0)
