"""Times the C++ sampler beside transformers' and beside one plain read of the logits."""

import pytest

from microengine.bench.sampler_case import LOGIT_SHAPES, SamplerCase


@pytest.mark.parametrize("way", ["sampler", "transformers", "read"])
@pytest.mark.parametrize("rows", [1, 32, 256])
@pytest.mark.parametrize("vocab_size", [49_152, 151_936])
@pytest.mark.parametrize("shape", LOGIT_SHAPES)
def test_one_step(benchmark, shape, vocab_size, rows, way):
    case = SamplerCase(shape, rows, vocab_size)
    benchmark.group = f"{shape} logits, {rows} x {vocab_size}"
    result = benchmark(getattr(case, way))

    if way == "read":
        assert result.isfinite()
    else:
        assert len(result) == rows
