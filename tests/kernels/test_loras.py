"""Adapters' terms in each backend's matmul, against weights with the adapter merged in."""

import dataclasses

import pytest
import torch

from block_cases import random_blocks
from helpers import INSTRUCTION_SETS
from microengine_kernels import CpuKernels, Norm, select_backend
from microengine_kernels.formats import Int8Weight
from microengine_kernels.loras import LoraChange, LoraTerm
from microengine_kernels.transfer import HOST
from triton_cases import REFERENCE, assert_close, batch_of

WIDTH = 64
INNER = 96
# The first and the last tile of rows have one adapter, and the others have many. No adapter is in
# slot 5, and slot 70 is beyond the room that a directory starts with.
SLOTS = [1] * 17 + [0, 2, 70, 1, 5, 2, 0, 70] * 3 + [2] * 9
RANKS = {1: (3, 5, 4, 2), 2: (None, 17, None, 33), 70: (16, None, 1, None)}
FORMATS = {
    "dense": lambda weight: weight,
    "int8": Int8Weight.quantize,
    "blocks": lambda weight: random_blocks("Q4_0", *weight.shape, weight.dtype),
}


class Case:
    """A gated MLP and an output layer, with an adapter in each slot of RANKS."""

    def __init__(self, dtype, form="dense"):
        def random(*shape):
            return (torch.randn(shape) / shape[1] ** 0.5).to(dtype)

        shapes = [(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER), (37, WIDTH)]
        self.weights = [FORMATS[form](random(*shape)) for shape in shapes]
        self.x = torch.randn(len(SLOTS), WIDTH)
        self.terms = {}  # by slot, and by the index of the weight
        for slot, ranks in RANKS.items():
            self.terms[slot] = {
                index: LoraTerm(INNER * (index == 1), random(rank, size), random(count, rank), 0.5)
                for index, (rank, (count, size)) in enumerate(zip(ranks, shapes, strict=True))
                if rank
            }

    def run(self, backend, rows=slice(None), with_loras=True):
        matrices = pack(backend, self.weights)
        loras = backend.new_loras()
        for slot, terms in self.terms.items():
            owners = [[0, 1], [2], [3]]
            own_terms = [[terms[index] for index in own if index in terms] for own in owners]
            loras.add(slot, map(LoraChange, matrices, own_terms))
        return run(backend, matrices, self.x[rows], SLOTS[rows], loras if with_loras else None)

    def expected(self):
        by_slot = {slot: self._merged(slot) for slot in set(SLOTS)}
        return torch.stack([by_slot[slot][row] for row, slot in enumerate(SLOTS)])

    def _merged(self, slot):
        weights = [w if torch.is_tensor(w) else w.dequantize() for w in self.weights]
        weights = [weight.float() for weight in weights]
        for index, term in self.terms.get(slot, {}).items():
            weights[index] = weights[index] + term.scale * term.up.float() @ term.down.float()
        return run(REFERENCE, pack(REFERENCE, weights), self.x, SLOTS, loras=None)


def pack(backend, weights):
    gate, up, down, head = weights
    return [
        backend.pack([gate, up], torch.linspace(-1, 1, 2 * INNER), gated=True),
        backend.pack([down], torch.linspace(-1, 1, WIDTH)),
        backend.pack([head]),
    ]


def run(backend, matrices, x, slots, loras):
    """Each row of `x` is a sequence of its own."""
    gate_up, down, head = matrices
    table = backend.pack([x])
    norm = Norm(torch.linspace(0.5, 1.5, WIDTH, device=backend.device), 1e-6)

    def forward(ops):
        hidden = ops.embed(table)
        hidden = ops.linear(ops.linear(hidden, gate_up, norm=norm), down, add_to=hidden)
        return ops.linear(ops.select_outputs(hidden), head, norm=norm)

    batch = batch_of([([0], 0, 1, 1)] * len(x), 16, backend.device)
    on_host = torch.tensor(slots, dtype=torch.int32)
    attention = dataclasses.replace(
        batch.attention, lora_slots=on_host.to(backend.device), lora_slots_cpu=on_host
    )
    result = backend.compile(forward, loras)(dataclasses.replace(batch, attention=attention))
    return result.cpu().float().clone()


def assert_is_right_and_exact(backend, dtype, form):
    case = Case(dtype, form)
    together = case.run(backend)
    # A quantised matrix takes its inputs as 16-bit integers, where float32 has 24 bits.
    coarseness = 2 ** (24 - 16) if form != "dense" and dtype == torch.float32 else 1
    assert_close(together, case.expected(), dtype, roundings=8 * coarseness)

    is_base = torch.tensor([slot not in RANKS for slot in SLOTS])
    assert torch.equal(together[is_base], case.run(backend, with_loras=False)[is_base])
    case.x[20] = torch.nan  # which must stay in its row
    assert torch.equal(case.run(backend, slice(18, 25))[[0, 1, 4]], together[[18, 19, 22]])
    assert torch.equal(case.run(backend, slice(49, 50)), together[49:])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_the_cpu_kernels(name, dtype, form):
    torch.manual_seed(0)
    assert_is_right_and_exact(select_backend(HOST, CpuKernels(name, 2)), dtype, form)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_the_triton_kernels(subject, form):
    assert_is_right_and_exact(*subject, form)


@pytest.mark.slow
def test_the_vendors_matmul(subject):
    backend, dtype = subject
    case = Case(dtype)
    actual = case.run(select_backend(backend.device, None, exact=False))
    assert_close(actual, case.expected(), dtype, roundings=8)


def test_the_references():
    case = Case(torch.float32)
    assert_close(case.run(REFERENCE), case.expected(), torch.float32)


def test_a_table_says_when_a_graph_could_not_apply_an_adapter(subject):
    """A graph holds the address of each matrix's directory, and how many ranks to launch for."""
    backend, dtype = subject
    matrix = backend.pack([torch.zeros(8, 8, dtype=dtype)])
    loras = backend.new_loras()

    def outdates(slot, rank):
        term = LoraTerm(0, torch.ones(rank, 8), torch.ones(8, rank), 1.0)
        return loras.add(slot, [LoraChange(matrix, [term])])

    assert outdates(slot=1, rank=4)
    assert not outdates(slot=2, rank=16)
    assert outdates(slot=3, rank=17)
    assert not outdates(slot=63, rank=32)
    assert outdates(slot=64, rank=1)
    assert not outdates(slot=65, rank=1)


@pytest.mark.parametrize("term", [(4, 8, 5), (0, 7, 8)])
def test_a_term_that_does_not_fit_is_refused(term):
    first_channel, inputs, channels = term
    term = LoraTerm(first_channel, torch.ones(2, inputs), torch.ones(channels, 2), 1.0)
    with pytest.raises(ValueError, match="does not fit"):
        REFERENCE.new_loras().add(1, [LoraChange(REFERENCE.pack([torch.ones(8, 8)]), [term])])
