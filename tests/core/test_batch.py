"""Everything that carries a batch follows its declared fields, so no field can be forgotten."""

import msgspec
import numpy
import pytest
import torch

from helpers import PLAIN, greedy, random_prompts
from microengine import Engine
from microengine.core.batch import FIELDS, upload_batch
from microengine.distributed.messages import StepMessage
from microengine_kernels import cuda
from microengine_kernels.placeholders import resolve_pending


@pytest.fixture
def steps(tiny, monkeypatch):
    """For each step of five requests: the batch, and the graph's buffers as it replayed."""
    monkeypatch.setattr(cuda, "graph_recorder", lambda device: lambda work: work)
    worker = (engine := Engine(tiny(), max_num_seqs=9, **PLAIN)).internals.core.runner
    forward = worker.forward
    seen = []

    def watched(batch):
        logits = forward(batch)
        graph = worker.passes[0].graphs.graph_for(batch)
        if graph:
            seen.append((batch, {name: each.clone() for name, each in graph.inputs.items()}))
        return logits

    monkeypatch.setattr(worker, "forward", watched)
    engine.generate(random_prompts([3, 15, 40, 9, 1]), greedy(4))
    assert len(seen) == 4
    return seen


def test_a_graph_sees_every_field(steps):
    for batch, buffers in steps:
        assert tuple(buffers) == FIELDS
        for name, tensor in batch.tensors().items():
            assert torch.equal(buffers[name][tuple(map(slice, tensor.shape))], tensor), name


def test_padding_has_a_state_slot_that_no_request_holds(steps):
    for batch, _ in steps:
        slots = batch.attention.state_slots.tolist()
        assert slots[:5] == [0, 1, 2, 3, 4] and set(slots[5:]) == {9}


def test_another_rank_gets_every_field(steps):
    for batch, _ in steps:
        content = msgspec.msgpack.encode(StepMessage.of(0, batch))
        host = msgspec.msgpack.decode(content, type=StepMessage).host_batch()
        assert (host.state, host.num_outputs) == (batch.attention.state, 5)
        torch.testing.assert_close(
            upload_batch(host, torch.device("cpu")).tensors(), batch.tensors()
        )
        assert {array.dtype.type for array in host.arrays().values()} == {
            numpy.int32,
            numpy.float32,
        }


def test_placeholders_take_the_previous_steps_tokens():
    ids = torch.tensor([7, -3, -1, -2, 0])
    assert resolve_pending(ids, torch.tensor([40, -1, 42])).tolist() == [7, 42, 40, -1, 0]
