"""The C++ sampler beside transformers' and beside one plain read of the logits."""

import pytest

from microengine.bench.sampler_case import SamplerCase


@pytest.mark.parametrize("way", ["sampler", "transformers", "read"])
@pytest.mark.parametrize("rows", [1, 32, 256])
@pytest.mark.parametrize("size", [49_152, 151_936])
@pytest.mark.parametrize("shape", ["peaked", "flat"])
def test_one_step(benchmark, shape, size, rows, way):
    benchmark.group = f"{shape} logits, {rows} x {size}"
    result = benchmark(getattr(SamplerCase(shape, rows, size), way))
    assert result.isfinite() if way == "read" else len(result) == rows
