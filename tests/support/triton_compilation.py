"""Takes the CUDA backend's real launches as far as compiling, which needs no card, and prints a JSON report.

It needs a process of its own, since a kernel that is defined for the interpreter cannot be compiled.
"""

import json
import sys
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget

from microengine import SamplingParams
from microengine.sampling.sampler import Sampler
from microengine.sampling.state import SamplingState
from microengine.scheduler.plan import Span
from microengine.worker.batch_builder import build_batch, dummy_sequence
from microengine_kernels import Norm, cuda, select_backend
from microengine_kernels.delta_rule import delta_rule
from microengine_kernels.transfer import HOST


class NoCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, *args, grid, warmup, **options):
    kernel = launch(self, *args, grid=grid, warmup=True, **options)
    assert kernel.asm["cubin"]
    variants[kernel.name][kernel.hash] = kernel.metadata.shared


triton.runtime.driver.set_active(NoCard())
launch, triton.JITFunction.run, variants = triton.JITFunction.run, compile_only, defaultdict(dict)
cuda.runs_triton = lambda device: True
backend, sampler = select_backend(HOST, None), Sampler(10**6, None, HOST, False)


def run(spans, heads=16, kv_heads=8, head_dim=128, **options):
    def matrix(*outputs, inputs=64, **settings):
        return backend.pack(
            [torch.zeros(size, inputs, dtype=torch.bfloat16) for size in outputs], **settings
        )

    def forward(ops):
        hidden, head_norm = ops.embed(matrix(1)), Norm(torch.ones(head_dim), 1e-6)
        qkv = ops.linear(hidden, matrix((heads + 2 * kv_heads) * head_dim), norm=norm)
        rotary = ops.rotary(torch.ones(head_dim // 2), 1.0)
        attended = ops.attention(
            qkv, rotary, cache, qk_norm=None if options else (head_norm, head_norm), **options
        )
        hidden = ops.linear(attended, matrix(64, inputs=heads * head_dim), add_to=hidden)
        return ops.select_outputs(ops.linear(hidden, matrix(4992, 4992, gated=True), norm=norm))

    norm, cache = (
        Norm(torch.ones(64), 1e-6),
        backend.new_cache(1, 16, kv_heads, head_dim, torch.bfloat16),
    )
    plan = [Span(dummy_sequence(end, 16, 0), start, end, known) for start, end, known in spans]
    state = SamplingState(SamplingParams(repetition_penalty=2), range(len(plan)))
    work = sampler.prepare([(state, ()) for span in plan for _ in span.drawn])
    batch = build_batch(plan, 16, HOST, work.uploads)
    sampler(backend.compile(forward)(batch), work, batch.extras)


def every_state(rows, length, **shape):
    run([(0, length, length)] + [(1, 2, 2)] * (rows - 1), **shape)
    run([(length, length + 1, length + 1)] * rows, **shape)
    run([(length, length + 3, length + 1)] * rows, **shape)
    delta_rule(
        torch.zeros(rows, 8256),
        torch.zeros(rows, 4, dtype=torch.int32),
        torch.zeros(1, 32, 128, 128),
        16,
        1,
        None,
    )


def count():
    return {name: len(compiled) for name, compiled in variants.items()}


for rows in (2, 130):  # with and without splitting over the keys
    every_state(rows, 5)
report = {"at first": count()}
for rows, length in [(1, 2), (3, 16), (16, 33), (17, 256), (64, 15), (256, 7)]:
    every_state(rows, length)
report["at other sizes"] = count()
every_state(2, 5, heads=9, kv_heads=3, head_dim=64, window=4)
every_state(2, 5, heads=8, kv_heads=1, head_dim=256, softcap=50.0)
report["shared memory"] = max(size for compiled in variants.values() for size in compiled.values())
print(json.dumps(report))
