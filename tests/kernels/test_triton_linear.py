"""The exact matmul against its reference: in the interpreter, and with `--gpu` on a GPU."""

import pytest
import torch
from torch.nn import functional

from microengine_kernels import Norm, select_backend
from microengine_kernels.formats import Int8Weight
from triton_cases import REFERENCE, assert_close, batch_of

pytest.importorskip("triton")

from microengine_kernels.cuda import linear, tiles
from microengine_kernels.cuda.chain import ALIGNMENT
from microengine_kernels.cuda.tile_table import Probe
from microengine_kernels.cuda.tiles import Shape, Tile

SMALL = Tile(tokens=16, channels=32, depth=32, warps=4, stages=2)
PERSISTENT = SMALL._replace(persistent=True)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("tile", "tokens", "channels", "inputs"),
    [
        (SMALL, 1, 2, 1),
        (SMALL, 19, 70, 75),
        (SMALL, 147, 34, 32),  # a whole band of token tiles, and a part of another
        (PERSISTENT, 19, 96, 48),
    ],
)
@pytest.mark.parametrize("epilogue", ["none", "bias and gate", "bias and residual"])
def test_any_sizes_give_the_product(subject, tile, tokens, channels, inputs, epilogue):
    backend, dtype = subject
    x = torch.randn(tokens, inputs).to(dtype)
    weight = (torch.randn(channels, inputs) / inputs**0.5).to(dtype)
    expected = x.float() @ weight.float().T
    options = {}
    if "bias" in epilogue:
        bias = torch.randn(channels)
        options["bias"] = bias.to(backend.device)
        expected += bias
    if "gate" in epilogue:
        options["gated"] = True
        expected = functional.silu(expected[:, ::2]) * expected[:, 1::2]
    if "residual" in epilogue:
        residual = torch.randn(tokens, channels)
        options["residual"] = residual.to(backend.device)
        expected += residual

    actual = linear.linear(x.to(backend.device), weight.to(backend.device), tile, **options)
    assert actual.dtype == (torch.float32 if "residual" in epilogue else dtype)
    assert_close(actual.cpu().float(), expected, actual.dtype, roundings=1)


def run_mlp(backend, weights, x):
    """Runs a norm and an MLP with biases, and then adds a gated product, on the rows of `x`."""
    gate, up, down, square = weights
    norm = Norm(torch.linspace(0.5, 1.5, x.shape[1], device=backend.device), 1e-6)
    first = backend.pack([gate, up], torch.linspace(-1, 1, 2 * gate.shape[0]), gated=True)
    second = backend.pack([down], torch.linspace(-1, 1, down.shape[0]))
    third = backend.pack([square, square], gated=True)

    def forward(ops):
        hidden = ops.embed(backend.pack([x]))
        hidden = ops.linear(ops.linear(hidden, first, norm=norm), second, add_to=hidden)
        return ops.linear(hidden, third, norm=norm, add_to=hidden)

    return backend.compile(forward)(batch_of([([0], 0, len(x), len(x))], 512, backend.device)).cpu()


def mlp_weights(dtype, width=40, inner=50):
    sizes = [(inner, width), (inner, width), (width, inner), (width, width)]
    return [(torch.randn(size) / size[1] ** 0.5).to(dtype) for size in sizes]


@pytest.mark.grid
def test_a_row_has_the_same_bits_alone_as_in_a_batch(subject):
    backend, dtype = subject
    weights = mlp_weights(dtype)
    x = torch.randn(67, 40)
    x[1] = torch.nan  # which must stay in its row
    together = run_mlp(backend, weights, x)
    for rows in (slice(0, 1), slice(66, 67), slice(62, 66)):
        assert torch.equal(run_mlp(backend, weights, x[rows]), together[rows])


def test_int8_weights_keep_their_scales_when_interleaved(subject):
    backend, dtype = subject
    weights = [Int8Weight.quantize(weight) for weight in mlp_weights(dtype)]
    widened = [weight.dequantize().float() for weight in weights]
    x = torch.randn(3, 40)
    assert_close(run_mlp(backend, weights, x), run_mlp(REFERENCE, widened, x), dtype)


@pytest.mark.parametrize("exact", [True, False])
def test_each_mode_keeps_to_its_own_matmul(subject, monkeypatch, exact):
    backend, dtype = subject
    weights = mlp_weights(dtype)
    x = torch.randn(3, 40)
    expected = run_mlp(REFERENCE, [weight.float() for weight in weights], x)
    monkeypatch.delattr(functional if exact else linear, "linear")
    assert_close(run_mlp(select_backend(backend.device, None, exact), weights, x), expected, dtype)


@pytest.mark.parametrize("exact", [True, False])
def test_a_step_may_have_no_output_rows(subject, exact):
    backend, dtype = subject
    backend = select_backend(backend.device, None, exact)
    square = torch.randn(8, 8).to(dtype)
    plain = backend.pack([square])
    gated = backend.pack([square, square], gated=True)
    norm = Norm(torch.ones(8, device=backend.device), 1e-6)

    def forward(ops):
        hidden = ops.select_outputs(ops.embed(plain))
        hidden = ops.linear(ops.linear(hidden, gated, norm=norm), plain, add_to=hidden)
        return ops.linear(hidden, plain, norm=norm)

    unfinished_prompt = batch_of([([0], 0, 3, 9)], 16, backend.device)
    assert backend.compile(forward)(unfinished_prompt).shape == (0, 8)


@pytest.mark.parametrize(
    ("channels", "inputs", "row_bytes"),
    [(1024, 1024, 2048), (24576, 4096, 640), (151936, 1024, 0), (64, 72, 128), (64, 75, 0)],
)
def test_a_prefetch_stays_aligned_and_within_its_row(channels, inputs, row_bytes):
    weight = torch.empty(channels, inputs, dtype=torch.bfloat16, device="meta")
    part_bytes = linear.prefetch_bytes(weight, parts=8)
    assert 8 * part_bytes == row_bytes
    assert part_bytes % ALIGNMENT == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("channels", "gated"), [(1024, False), (24576, True)])
def test_the_default_tiles_agree_on_this_card(dtype, channels, gated):
    shape = Shape(channels, 1024, dtype, gated, has_bias=False)
    probe = Probe(shape, torch.device("cuda:0"))
    faults = {bucket: probe.fault(tiles.default_tile(shape, bucket)) for bucket in tiles.BUCKETS}
    assert faults == dict.fromkeys(tiles.BUCKETS)
