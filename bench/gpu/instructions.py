"""Counts the instructions in the quantised matmul's compiled loops, which needs no GPU.

It prints the most speed that they allow on an H100. A real step can only be slower: the count knows
nothing of latency, or of a matrix that is too small to fill the GPU.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import torch
import triton

from bench.gpu.no_card import compile_for
from microengine_kernels.blocks import BlockFormat, BlockScales, BlockWeight, Codes
from microengine_kernels.cuda import stack
from microengine_kernels.cuda.backend import TritonBackend
from microengine_kernels.interface import Projection
from microengine_kernels.reference.matrices import STEP_INPUTS
from microengine_kernels.rounding import quantize_int4

# An H100 SXM has 132 multiprocessors. Each starts 128 threads' instructions in a cycle.
_INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.755e9
_BFLOAT16_WEIGHTS_PER_SECOND = 3.35e12 / 2
_PEAK_FLOPS = 989e12
# The pipes that take fewer, each with its instructions and the cycles that a warp holds it for.
_SLOW_PIPES = [
    (re.compile(r"LOP3|SHF|PRMT|SEL|IADD3|LEA|ISETP|VIMNMX|IMNMX|SGXT|I2FP|F2FP|MOV$"), 2),
    (re.compile(r"I2F$|F2F$|F2I$|MUFU"), 8),
]
_SIDE = 4096
_PROMPT_TOKENS = 2048
_PROMPT_TERAFLOPS = 350


class _Format(NamedTuple):
    weight: BlockWeight
    speedup: float  # that its decode loop must allow, against bfloat16


def _formats() -> dict[str, _Format]:
    def blocks(format: BlockFormat, dtype: torch.dtype, zero_points: bool = False) -> BlockWeight:
        scales = torch.ones(128, _SIDE // format.block, dtype=dtype)
        mins = (scales, None, scales.to(torch.int8)) if zero_points else ()
        codes = torch.zeros(128, _SIDE, dtype=torch.uint8)
        return BlockWeight(
            codes, format, BlockScales(torch.ones(128), scales, *mins), torch.bfloat16
        )

    return {
        "int4, Q4_K": _Format(quantize_int4(torch.ones(128, _SIDE, dtype=torch.bfloat16)), 2.5),
        "Q4_0": _Format(blocks(BlockFormat(Codes.BITS4, 32, 32, 8), torch.float16), 2.5),
        "AWQ, GPTQ": _Format(blocks(BlockFormat(Codes.BITS4, 128, 128), torch.float16, True), 2.5),
        "MXFP4": _Format(blocks(BlockFormat(Codes.E2M1, 32, 32), torch.bfloat16), 2.5),
        "NVFP4": _Format(blocks(BlockFormat(Codes.E2M1, 16, 16), torch.bfloat16), 2.5),
        "FP8": _Format(blocks(BlockFormat(Codes.E4M3, 128, 128), torch.float32), 1.8),
    }


def loop_instructions(cubin: bytes) -> Counter[str]:
    """Returns the instructions of the longest loop, by name."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name])
    found = re.findall(r"/\*(\w{4,5})\*/\s+(?:@!?\w+ )?(\w+)([^;]*);", listing.decode())
    code = [(int(address, 16), name, rest) for address, name, rest in found]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name == "BRA"]
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    return Counter(name for address, name, _ in code if start <= address <= end)


def cycles_per_weight(
    weight: BlockWeight, num_tokens: int, compiled: list[Any]
) -> tuple[float, int]:
    """Returns what the busiest pipe spends on a weight, and how many tokens that serves."""
    matrix = TritonBackend(torch.device("cpu")).pack_stack([Projection([weight])])
    tile = stack.choose_tile(num_tokens, matrix)
    stack.multiply_by_head(torch.empty(num_tokens, _SIDE, dtype=weight.dtype), matrix, tile)
    counts = loop_instructions(compiled[-1].asm["cubin"])
    cycles = counts.total()
    for names, each in _SLOW_PIPES:
        cycles = max(cycles, each * sum(counts[name] for name in counts if names.match(name)))
    return cycles * 32 * tile.warps / (tile.channels * STEP_INPUTS), tile.tokens


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    compiled: list[Any] = []
    compile_for("90", compiled.append)
    print(f"| Triton {triton.__version__} | Decoding, against bfloat16 | Prompts, TFLOP/s |")
    print("| --- | --- | --- |")
    passes = True
    for name, (weight, least_speedup) in _formats().items():
        cycles, _ = cycles_per_weight(weight, 1, compiled)
        speedup = _INSTRUCTIONS_PER_SECOND / cycles / _BFLOAT16_WEIGHTS_PER_SECOND
        cycles, num_tokens = cycles_per_weight(weight, _PROMPT_TOKENS, compiled)
        # Minimums take a second product.
        has_mins = weight.scales.block_mins is not None and not weight.scales.shares_scales
        peak = _PEAK_FLOPS / (1 + has_mins)
        teraflops = min(_INSTRUCTIONS_PER_SECOND / cycles * 2 * num_tokens, peak) / 1e12
        print(f"| {name} | {speedup:.2f}x | {teraflops:.0f} |", flush=True)
        passes &= speedup >= least_speedup and teraflops >= _PROMPT_TERAFLOPS
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
