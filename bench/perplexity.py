"""Compares int8 with 16-bit weights by perplexity on 10,000 tokens of prose."""

import argparse
import math
import statistics
from pydoc_data.topics import topics

from microengine import Engine, SamplingParams
from microengine.config import DEFAULT_MODEL


def perplexity(engine: Engine) -> float:
    ids = engine._core.inputs.tokenizer.encode(
        " ".join(" ".join(topics.values()).split())[:100_000]
    )
    windows = [ids[start : start + 2000] for start in range(0, 10_000, 2000)]
    results = engine.generate(
        windows, SamplingParams(max_tokens=0, prompt_logprobs=0), progress=False
    )
    return math.exp(
        -statistics.mean(e.logprob for result in results for e in result.prompt_logprobs or () if e)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    wide, narrow = perplexity(Engine(model)), perplexity(Engine(model, quantization="int8"))
    print(f"perplexity {wide:.3f} in 16 bits and {narrow:.3f} in int8: {narrow / wide - 1:+.2%}")
