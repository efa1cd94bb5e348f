"""Compiles every Triton kernel for real cards, which needs none, and prints each one's shared memory as JSON.

It needs a process of its own, since a kernel that is defined for the interpreter cannot be compiled.
"""

import json

import triton
from triton.backends.compiler import GPUTarget

from microengine_kernels.gpu import sampler


def shared_memory(kernel, capability, pointers, constants, **options):
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


report = {}
for capability in (80, 90):
    pointers = dict.fromkeys(["settings", "entries", "recent", "masks", "tokens"], "*i32")
    pointers |= {"logits": "*bf16", "scratch": "*fp32"}
    report[f"sample {capability}"] = shared_memory(
        sampler.sample_kernel, capability, pointers, {"BLOCK": 4096}, num_warps=16, enable_fp_fusion=False
    )
print(json.dumps(report))
