"""Random matrices in each of the formats that the block kernels serve."""

import math

import torch

from microengine_kernels.blocks import BlockFormat, BlockScales, BlockWeight, Codes

WIDE_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Each is a format, the type of its blocks' scales, and the other factors that it has.
FORMATS = {
    "Q4_0": (BlockFormat(Codes.BITS4, 32, 32, 8), torch.float16, ""),
    "Q4_1": (BlockFormat(Codes.BITS4, 32, 32), torch.float16, "block_mins"),
    "Q5_0": (BlockFormat(Codes.BITS5, 32, 32, 16), torch.float16, ""),
    "Q8_0": (BlockFormat(Codes.BITS8, 32, 32, 128), torch.float16, ""),
    "Q4_K": (
        BlockFormat(Codes.BITS4, 32, 256),
        torch.float16,
        "block_mins group_scales group_mins",
    ),
    "Q5_K": (
        BlockFormat(Codes.BITS5, 32, 128),
        torch.float32,
        "block_mins group_scales group_mins",
    ),
    "Q2_K": (
        BlockFormat(Codes.BITS2, 16, 256),
        torch.float16,
        "block_mins group_scales group_mins",
    ),
    "Q3_K": (BlockFormat(Codes.BITS3, 16, 256, 4), torch.float16, "group_scales"),
    "IQ4_NL": (BlockFormat(Codes.BITS4, 32, 32, table=WIDE_TABLE), torch.float16, ""),
    "IQ4_XS": (BlockFormat(Codes.BITS4, 32, 256, table=WIDE_TABLE), torch.float16, "group_scales"),
    "IQ2_XS": (
        BlockFormat(Codes.BITS3, 16, 256, table=WIDE_TABLE[4:12]),
        torch.float16,
        "group_scales",
    ),
    "Q6_K": (BlockFormat(Codes.BITS6, 16, 256, 32), torch.float16, "group_scales"),
    "AWQ": (BlockFormat(Codes.BITS4, 128, 128), torch.float16, "zero_points"),
    "a cut AWQ": (BlockFormat(Codes.BITS4, 16, 48), torch.bfloat16, "zero_points"),
    "W8A8": (BlockFormat(Codes.BITS8, 4096, 4096, 128), torch.bfloat16, ""),
    "mixed": (BlockFormat(Codes.BITS8, 16, 16), torch.float32, "block_mins"),
    "MXFP4": (BlockFormat(Codes.E2M1, 32, 32), torch.bfloat16, ""),
    "NVFP4": (BlockFormat(Codes.E2M1, 16, 16), torch.bfloat16, ""),
    "FP8": (BlockFormat(Codes.E4M3, 128, 128), torch.float32, ""),
}


BYTE_FORMATS = [name for name in FORMATS if name != "FP8"]


def random_blocks(name, outputs, inputs, dtype=torch.float32, byte_inputs=False):
    """Returns a matrix whose rows have a length of 1."""
    format, scale_dtype, parts = FORMATS[name]
    format = format._replace(byte_inputs=byte_inputs)
    codes = torch.randint(2**format.codes.bits, (outputs, inputs), dtype=torch.uint8)
    if format.codes is Codes.E4M3:
        codes[codes & 127 == 127] = 1  # these are NaN
    blocks = (outputs, math.ceil(inputs / format.block))
    groups = (outputs, math.ceil(inputs / format.group))
    factors = {"block_scales": torch.randn(blocks).to(scale_dtype)}
    if "block_mins" in parts:
        factors["block_mins"] = 8 * torch.randn(blocks).to(scale_dtype)
    for part in ("group_scales", "group_mins"):
        if part in parts:
            factors[part] = torch.randint(-128, 128, groups, dtype=torch.int8)
    if "zero_points" in parts:
        factors["block_mins"] = factors["block_scales"]
        factors["group_mins"] = torch.randint(16, groups, dtype=torch.int8)
    weight = BlockWeight(codes, format, BlockScales(torch.ones(outputs), **factors), dtype)
    weight.scales.row_scales.copy_(1 / weight.dequantize().norm(dim=1).clamp(min=1e-3))
    return weight
