"""Compiles the kernels that the CUDA backend launches, which needs no GPU, and reports in JSON.

Its argument is an architecture, such as 90 or gfx942. It needs a process of its own, since a kernel
that is defined for the interpreter cannot be compiled. The shapes are those of real models.
"""

import dataclasses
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
from triton.backends.nvidia.compiler import get_ptxas

from bench.gpu.no_card import compile_for
from block_cases import FORMATS, random_blocks
from microengine import SamplingParams
from microengine.core.sampling.sampler import Sampler
from microengine.core.sampling.state import SamplingState
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.diagnostics.trial import build_batch
from microengine_kernels import Norm, select_backend
from microengine_kernels.cuda import chain, tile_table
from microengine_kernels.cuda.stack import TILE_HEIGHTS
from microengine_kernels.formats import Int8Weight
from microengine_kernels.interface import Projection
from microengine_kernels.loras import LoraChange, LoraTerm
from microengine_kernels.settings import (
    GELU,
    RELU,
    Convolution,
    DeltaNet,
    Gate,
    HeadNorms,
    Indexer,
    QueryScaling,
    Routing,
    Scoring,
)
from microengine_kernels.transfer import HOST, upload

ARCHITECTURE = sys.argv[1]
IS_OLD = ARCHITECTURE == "75"  # on which the engine takes float16 and cuBLAS
DTYPE = torch.float16 if IS_OLD else torch.bfloat16
BLOCK_SIZE = 16
HIDDEN_SIZE = 4096
SOME_FORMATS = ["Q4_K", "Q6_K", "AWQ", "MXFP4", "FP8"]  # sm_90 compiles them all
# A read or a write of global memory. A prefetch is neither.
GLOBAL_ACCESS = re.compile(r"\b(ld|st|atom|red)\.[\w.]*global|cp\.async\.(ca|cg|bulk\.tensor)")

# For each kernel's name, the bytes of shared memory that each compiled variant takes.
variants = defaultdict(dict)
spills = {}  # for each variant, its kernel's name and the bytes that it spills
early = set()  # the chained kernels that may touch memory before they have waited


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
    command = [
        get_ptxas(kernel.metadata.target.arch).path,
        "--verbose",
        "--output-file",
        os.devnull,
    ]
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


def note(kernel):
    variants[kernel.name][kernel.hash] = kernel.metadata.shared
    if kernel.hash not in spills and ARCHITECTURE.isdigit():
        spills[kernel.hash] = (
            f"{kernel.name} {[*kernel.src.constants.values()]}",
            spilled_bytes(kernel),
        )
        if kernel.metadata.launch_pdl and not waits_first(kernel.asm["ptx"]):
            early.add(kernel.name)


compile_for(ARCHITECTURE, note)
chain.EXPERIMENTAL = "experimental" in sys.argv
tile_table.same_bits = lambda first, second: True  # nothing is computed
torch.nn.functional.linear = lambda x, weight, bias: x.new_empty(len(x), len(weight))
rejections = logging.handlers.BufferingHandler(capacity=1000)  # of tiles that do not compile
logging.getLogger(tile_table.__name__).addHandler(rejections)
exact_backend = select_backend(HOST, None, exact=not IS_OLD)
vendor_backend = select_backend(HOST, None, exact=False)
sampler = Sampler(10**6, None, HOST, False)


@functools.cache
def packed(backend, *outputs, inputs=HIDDEN_SIZE, gated=False):
    weights = [torch.zeros(size, inputs, dtype=DTYPE) for size in outputs]
    return backend.pack(weights, gated=gated)


def run_step(spans, backend=exact_backend, heads=32, kv_heads=8, head_dim=128, **options):
    """Launches one layer and the sampler, on (start, end, known tokens) spans."""
    matrix = functools.partial(packed, backend)
    norm = Norm(torch.ones(HIDDEN_SIZE), 1e-6)
    head_norm = Norm(torch.ones(head_dim), 1e-6)
    norms = None if options else HeadNorms(head_norm, head_norm)
    cache = backend.new_cache(1, BLOCK_SIZE, kv_heads, head_dim, DTYPE)

    def forward(ops):
        hidden = ops.embed(matrix(HIDDEN_SIZE))
        qkv = ops.linear(hidden, matrix((heads + 2 * kv_heads) * head_dim), norm=norm)
        rotary = ops.rotary(torch.ones(head_dim // 2), 1.0)
        attended = ops.attention(qkv, rotary, cache, norms=norms, scoring=Scoring(**options))
        hidden = ops.linear(attended, matrix(HIDDEN_SIZE, inputs=heads * head_dim), add_to=hidden)
        return ops.select_outputs(ops.linear(hidden, matrix(12288, 12288, gated=True), norm=norm))

    launch_step(backend, forward, spans)


@functools.cache
def stack(count, outputs, inputs, gated=False, biased=False, quantized=False):
    weight = torch.zeros(outputs, inputs, dtype=DTYPE)
    weights = [Int8Weight.quantize(weight) if quantized else weight] * (1 + gated)
    bias = torch.zeros(outputs * (1 + gated)) if biased else None
    one = exact_backend.pack_stack([Projection(weights, bias)], gated=gated)
    return one.map(lambda tensor: tensor.expand(count, *tensor.shape[1:]))


def zeros(rows, width):
    return torch.zeros(rows, width, dtype=DTYPE)


def run_experts(ops, rows, count=128, gate=GELU, groups=(1, 1), **layout):
    ones = torch.ones(count)
    routing = Routing(8, groups != (1, 1), True, ones, ones, *groups)
    gate_up = stack(count, 768, HIDDEN_SIZE, gated=True, **layout)
    down = stack(count, HIDDEN_SIZE, 768, **layout)
    hidden = zeros(rows, HIDDEN_SIZE).float()
    norm = Norm(torch.ones(HIDDEN_SIZE), 1e-6)
    logits = zeros(rows, count)
    return ops.experts(hidden, logits, routing, gate_up, down, norm=norm, add_to=hidden, gate=gate)


def run_recent_layers(ops, rows):
    """Launches Nemotron's Mamba-2, LFM3's convolution, and Qwen4's streams and attention."""
    ones = torch.ones(64)
    taps = torch.ones(4, 6144)
    mamba = DeltaNet(8, 64, 128, 64, taps, ones, ones, None, convolution_bias=taps[0], skips=ones)
    inputs = zeros(rows, mamba.prepared_width + mamba.value_width)
    ops.delta_net(inputs, mamba, torch.zeros(1, mamba.state_size))
    one = zeros(rows, 2048)
    ops.gated(one, one, RELU)
    layer = Convolution(torch.ones(7, 2048))
    ops.convolve(one, layer, torch.zeros(1, layer.history_length, 2048))

    streams = ops.norm(ops.to_streams(one, 4), Norm(torch.ones(8192), 1e-6), groups=4)
    gates = ops.stream_scores(streams, streams, 4)
    ops.to_streams(ops.mix_streams(streams, zeros(rows, 8192), 4), 4, gates, add_to=streams)
    norm = Norm(torch.ones(256), 1e-6)
    caches = [torch.zeros(1, BLOCK_SIZE, width, dtype=torch.float16) for width in (1024, 256)]
    indexer = Indexer(4, 512, norm, norm, torch.ones(32), 1.0)
    inputs = zeros(rows, 20 * 256), zeros(rows, 17 * 256), torch.zeros(rows, 64)
    ops.indexed_attention(*inputs, *caches, HeadNorms(norm, norm), indexer)


def run_other_layers(spans):
    """Launches experts, Qwen3.5's DeltaNet, DeepSeek's attention and the pointwise ops."""
    rows = sum(end - start for start, end, _ in spans)
    ones = torch.ones(32)
    layer = DeltaNet(16, 32, 128, 128, torch.ones(4, 8192), ones, ones, Norm(torch.ones(128), 1e-6))
    latents = torch.zeros(1, BLOCK_SIZE, 576, dtype=torch.float16)
    latent_norm = Norm(torch.ones(512), 1e-6)

    def forward(ops):
        inputs = zeros(rows, layer.prepared_width + layer.value_width)
        recalled = ops.delta_net(inputs, layer, torch.zeros(1, layer.state_size))
        ops.soft_cap(ops.scale(ops.sigmoid_gate(recalled, zeros(rows, 1)), 2.0), 30.0)
        queries = ops.linear_by_head(zeros(rows, 16 * 192), stack(16, 576, 192))
        rotary = ops.rotary(ones, 1.0, axes=ones.int())
        ops.latent_attention(queries, zeros(rows, 576), rotary, latents, latent_norm, 0.1)
        run_recent_layers(ops, rows)
        return run_experts(ops, rows)

    batch = build_batch(plan_of(spans), BLOCK_SIZE, HOST)
    exact_backend.compile(forward)(dataclasses.replace(batch, rope_positions=torch.zeros(3, rows)))


def run_variants(ops):
    """Launches gpt-oss's and DeepSeek's experts, and the variants of attention's heads."""
    for rows in (2, 1200):
        run_experts(ops, rows, count=32, gate=Gate(1.702, limit=7.0, offset=1.0), biased=True)
        run_experts(ops, rows, count=256, groups=(8, 4), quantized=True)
    norm = Norm(torch.ones(256), 1e-6)
    cache = exact_backend.new_cache(1, BLOCK_SIZE, 2, 256, DTYPE)
    wide = [Norm(torch.ones(count * 256), 1e-6) for count in (16, 2)]
    ops.attention(
        zeros(2, 20 * 256),
        torch.zeros(2, 256),
        cache,
        norms=HeadNorms(*wide, across_heads=True),
        scoring=Scoring(query_scaling=QueryScaling(beta=0.1, period=16384)),
    )
    ops.shared_attention(zeros(1, 8 * 256), torch.zeros(1, 256), cache, norm, Scoring(window=512))
    norms = HeadNorms(norm, norm, values=True)
    return ops.attention(zeros(2, 20 * 256), torch.zeros(2, 64), cache, norms=norms)


def run_blocks(ops):
    """Launches each quantised format on a few rows and on many, and some as experts."""
    for name in FORMATS if ARCHITECTURE == "90" else SOME_FORMATS:
        weight = random_blocks(name, 64, HIDDEN_SIZE, DTYPE)
        for rows in (1, 200):
            ops.linear(zeros(rows, HIDDEN_SIZE), exact_backend.pack([weight]))
    ones = torch.ones(32)
    weight = random_blocks("MXFP4", 64, 2880, DTYPE)
    gate_up = exact_backend.pack_stack([Projection([weight, weight])] * 32, gated=True)
    down = exact_backend.pack_stack([Projection([random_blocks("MXFP4", 2880, 64, DTYPE)])] * 32)
    norm = Norm(torch.ones(2880), 1e-6)
    routing = Routing(4, False, True, ones, ones)
    return ops.experts(zeros(2, 2880), zeros(2, 32), routing, gate_up, down, norm=norm)


def run_loras():
    matrix = packed(exact_backend, HIDDEN_SIZE)
    loras = exact_backend.new_loras()
    term = LoraTerm(0, torch.zeros(16, HIDDEN_SIZE), torch.zeros(HIDDEN_SIZE, 16), 1.0)
    loras.add(1, [LoraChange(matrix, [term])])
    forward = exact_backend.compile(lambda ops: ops.linear(zeros(2, HIDDEN_SIZE), matrix), loras)
    forward(build_batch(plan_of([(0, 2, 2)]), BLOCK_SIZE, HOST))


def run_processed_logprobs():
    """Launches the sampler on Qwen's vocabulary, and reports what it sampled from."""
    sampler = Sampler(10**6, None, HOST, False, processed_logprobs=True)
    work = sampler.prepare([(SamplingState(SamplingParams(logprobs=0), [0]), ())])
    sampler.sample(zeros(1, 151_936), work, upload(work.uploads, HOST))


def plan_of(spans):
    plan = []
    for start, end, known in spans:
        sequence = Sequence([0] * end, end + 1)
        sequence.blocks = [0] * (end // BLOCK_SIZE + 1)
        plan.append(Span(sequence, start, end, known))
    return plan


def launch_step(backend, forward, spans):
    plan = plan_of(spans)
    state = SamplingState(SamplingParams(repetition_penalty=2), range(len(plan)))
    work = sampler.prepare([(state, ()) for span in plan for _ in span.sampled_positions])
    batch = build_batch(plan, BLOCK_SIZE, HOST, work.uploads)
    sampler.sample(backend.compile(forward)(batch), work, batch.extras)


def every_state(rows, length, **shape):
    """Launches a step with a prefill, a decode step and a step with drafts."""
    for spans in (
        [(0, length, length)] + [(1, 2, 2)] * (rows - 1),
        [(length, length + 1, length + 1)] * rows,
        [(length, length + 3, length + 1)] * rows,
    ):
        run_step(spans, **shape)
        if not shape:
            run_other_layers(spans)


def count_variants():
    return {name: len(compiled) for name, compiled in variants.items()}


for exact_backend.tile_rows in (*TILE_HEIGHTS[1:], None):
    every_state(2, 600)
report = {"at first": count_variants()}

for rows, length in [(1, 2), (3, 16), (16, 33), (17, 256), (64, 15), (256, 7)]:
    every_state(rows, length)
report["at other sizes"] = count_variants()

every_state(2, 5, heads=9, kv_heads=3, head_dim=64, window=4, sinks=torch.ones(9))
every_state(2, 5, heads=8, kv_heads=1, head_dim=256, softcap=50.0)
every_state(2, 5, heads=16, kv_heads=2, head_dim=512, scale=1.0)
exact_backend.compile(run_variants)(build_batch(plan_of([(0, 2, 2)]), BLOCK_SIZE, HOST))
exact_backend.compile(run_blocks)(build_batch(plan_of([(0, 2, 2)]), BLOCK_SIZE, HOST))
run_step([(0, 5, 5)], vendor_backend)
run_processed_logprobs()
run_loras()
for dtype in (torch.float16, torch.float32):  # packing launches each default tile
    odd = torch.zeros(1001, 75, dtype=dtype)
    exact_backend.pack([odd, odd], torch.zeros(2002), gated=True)

report["shared memory"] = {name: max(compiled.values()) for name, compiled in variants.items()}
report["spills"] = [spill for spill in spills.values() if spill[1]]
report["early"] = sorted(early)
report["rejected tiles"] = [record.getMessage() for record in rejections.buffer]
print(json.dumps(report))
