"""Compiles the kernels that the CUDA backend launches, which needs no card, and reports in JSON.

Its argument is a compute capability, such as 90. It needs a process of its own, since a kernel
that is defined for the interpreter cannot be compiled.
"""

import functools
import json
import logging.handlers
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget

from microengine import SamplingParams
from microengine.sampling.sampler import Sampler
from microengine.sampling.state import SamplingState
from microengine.scheduler.plan import Span
from microengine.scheduler.sequence import Sequence
from microengine.worker.batch_builder import build_batch
from microengine_kernels import Norm, cuda, select_backend
from microengine_kernels.cuda import tile_table
from microengine_kernels.delta_rule import delta_rule
from microengine_kernels.transfer import HOST

BLOCK_SIZE = 16
HIDDEN_SIZE = 256
# A read or a write of global memory. A prefetch is neither.
GLOBAL_ACCESS = re.compile(r"\b(ld|st|atom|red)\.[\w.]*global|cp\.async\.(ca|cg|bulk\.tensor)")

# For each kernel's name, the bytes of shared memory that each compiled variant takes.
variants = defaultdict(dict)
spills = {}  # for each variant, its kernel's name and the bytes that it spills
early = set()  # the chained kernels that may touch memory before they have waited
launch = triton.JITFunction.run


class NoCard:
    """A Triton driver that only names the card to compile for."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def stack_bytes(cubin):
    """Returns the bytes of each thread's stack, which is where registers spill to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def spilled_bytes(kernel):
    """Returns the bytes that each thread spills. A sine has a stack even without any spills."""
    if not stack_bytes(kernel.asm["cubin"]):
        return 0
    ptx = kernel.asm["ptx"]
    command = [triton.knobs.nvidia.ptxas.path, "--verbose", "--output-file", os.devnull]
    command += ["--gpu-name", re.search(r"\.target (\w+)", ptx)[1]]
    if not kernel.metadata.enable_fp_fusion:
        command.append("--fmad=false")
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        log = subprocess.check_output([*command, file.name], text=True, stderr=subprocess.STDOUT)
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def waits_first(ptx):
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    return wait and not GLOBAL_ACCESS.search(before)


def compile_only(self, *args, grid, warmup, **options):
    kernel = launch(self, *args, grid=grid, warmup=True, **options)
    assert kernel.asm["cubin"]
    variants[kernel.name][kernel.hash] = kernel.metadata.shared
    if kernel.hash not in spills:
        spills[kernel.hash] = kernel.name, spilled_bytes(kernel)
        if kernel.metadata.launch_pdl and not waits_first(kernel.asm["ptx"]):
            early.add(kernel.name)


triton.runtime.driver.set_active(NoCard())
triton.JITFunction.run = compile_only
cuda.runs_triton = lambda device: True
tile_table.same_bits = lambda first, second: True  # nothing is computed
rejections = logging.handlers.BufferingHandler(capacity=1000)  # of tiles that do not compile
logging.getLogger(tile_table.__name__).addHandler(rejections)
exact_backend = select_backend(HOST, None)
vendor_backend = select_backend(HOST, None, exact=False)
sampler = Sampler(10**6, None, HOST, False)


@functools.cache
def packed(backend, *outputs, inputs=HIDDEN_SIZE, gated=False):
    weights = [torch.zeros(size, inputs, dtype=torch.bfloat16) for size in outputs]
    return backend.pack(weights, gated=gated)


def run_step(spans, backend=exact_backend, heads=16, kv_heads=8, head_dim=128, **options):
    """Launches one layer and the sampler, on (start, end, known tokens) spans."""
    matrix = functools.partial(packed, backend)
    norm = Norm(torch.ones(HIDDEN_SIZE), 1e-6)
    head_norm = Norm(torch.ones(head_dim), 1e-6)
    qk_norm = None if options else (head_norm, head_norm)
    cache = backend.new_cache(1, BLOCK_SIZE, kv_heads, head_dim, torch.bfloat16)

    def forward(ops):
        hidden = ops.embed(matrix(HIDDEN_SIZE))
        qkv = ops.linear(hidden, matrix((heads + 2 * kv_heads) * head_dim), norm=norm)
        rotary = ops.rotary(torch.ones(head_dim // 2), 1.0)
        attended = ops.attention(qkv, rotary, cache, qk_norm=qk_norm, **options)
        hidden = ops.linear(attended, matrix(HIDDEN_SIZE, inputs=heads * head_dim), add_to=hidden)
        return ops.select_outputs(ops.linear(hidden, matrix(4992, 4992, gated=True), norm=norm))

    plan = []
    for start, end, known in spans:
        sequence = Sequence([0] * end, end + 1)
        sequence.blocks = [0] * (end // BLOCK_SIZE + 1)
        plan.append(Span(sequence, start, end, known))
    state = SamplingState(SamplingParams(repetition_penalty=2), range(len(plan)))
    work = sampler.prepare([(state, ()) for span in plan for _ in span.drawn])
    batch = build_batch(plan, BLOCK_SIZE, HOST, work.uploads)
    sampler.sample(backend.compile(forward)(batch), work, batch.extras)


def every_state(rows, length, **shape):
    """Launches a step with a prefill, a decode step, a step with drafts, and the delta rule."""
    run_step([(0, length, length)] + [(1, 2, 2)] * (rows - 1), **shape)
    run_step([(length, length + 1, length + 1)] * rows, **shape)
    run_step([(length, length + 3, length + 1)] * rows, **shape)

    inputs = torch.zeros(rows, 8256)
    runs = torch.zeros(rows, 4, dtype=torch.int32)
    states = torch.zeros(1, 32, 128, 128)
    delta_rule(inputs, runs, states, 16, 1, None)


def count_variants():
    return {name: len(compiled) for name, compiled in variants.items()}


for rows in (2, 130):  # with and without splitting over the keys
    every_state(rows, 5)
report = {"at first": count_variants()}

for rows, length in [(1, 2), (3, 16), (16, 33), (17, 256), (64, 15), (256, 7)]:
    every_state(rows, length)
report["at other sizes"] = count_variants()

every_state(2, 5, heads=9, kv_heads=3, head_dim=64, window=4)
every_state(2, 5, heads=8, kv_heads=1, head_dim=256, softcap=50.0)
run_step([(0, 5, 5)], vendor_backend)
for dtype in (torch.float16, torch.float32):  # packing launches each default tile
    odd = torch.zeros(1001, 75, dtype=dtype)
    exact_backend.pack([odd, odd], torch.zeros(2002), gated=True)

report["shared memory"] = max(size for compiled in variants.values() for size in compiled.values())
report["spills"] = [spill for spill in spills.values() if spill[1]]
report["early"] = sorted(early)
report["rejected tiles"] = [record.getMessage() for record in rejections.buffer]
print(json.dumps(report))
