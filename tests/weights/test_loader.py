"""Weights keep their names and their format on the way to a backend."""

import pytest
import torch
from safetensors.torch import load_file

from microengine.models.checkpoint import open_checkpoint
from microengine.models.collectives import Collectives
from microengine.models.decoder import Decoder
from microengine.models.weight_map import WeightMap
from microengine.weights.loader import Loader
from microengine.weights.precision import Precision
from microengine.weights.shard import Shard
from microengine_kernels import select_backend


@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2), Shard(3, 4)])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_each_matrix_is_where_the_loader_says(tiny, shard, quantization):
    checkpoint = open_checkpoint(str(tiny("qwen2")), None)
    source = checkpoint.files.open_weights()
    backend = select_backend(torch.device("cpu"), None)
    loader = Loader(source, Precision(torch.float32, quantization), backend, shard)
    collectives = Collectives()
    collectives.shard = shard
    decoder = Decoder(checkpoint.spec, loader, collectives)
    decoder.inventory = loader.inventory
    destinations = WeightMap([decoder], source.__contains__).destinations

    stored = load_file(checkpoint.folder / "model.safetensors")
    assert destinations.keys() == {name for name in stored if stored[name].dim() == 2}
    for name, (place,) in destinations.items():
        expected = place.part.of(stored[name])
        (matrix,) = place.target.packed
        weight = matrix.weight
        if matrix.gated:  # its gate and up channels are stored in turn
            weight = torch.cat([weight[0::2], weight[1::2]])
        actual = weight[place.first_channel :][: len(expected)]
        half_a_step = float(expected.abs().max()) / 250 if quantization else 0
        torch.testing.assert_close(actual, expected, atol=half_a_step, rtol=0)
        assert matrix.stored.dtype == (torch.int8 if quantization else torch.float32)
