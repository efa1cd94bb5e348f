"""Compares int8 and int4 with 16-bit weights by perplexity on 10,000 tokens of prose."""

import argparse
import math
import statistics

from bench.support.prose import PROSE
from microengine import Engine, SamplingParams
from microengine.config import DEFAULT_MODEL

TOKENS = 10_000
WINDOW_TOKENS = 2000
CHARACTERS = 100_000  # more than enough for those tokens


def prose_windows(engine: Engine, tokens: int) -> list[list[int]]:
    ids = engine.internals.inputs.tokenizer.encode(PROSE[:CHARACTERS])
    return [ids[start : start + WINDOW_TOKENS] for start in range(0, tokens, WINDOW_TOKENS)]


def perplexity(engine: Engine, windows: list[list[int]]) -> float:
    """Scores each window by itself, and returns the perplexity over all of them."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)

    logprobs = []
    for result in engine.generate(windows, params, progress=False):
        assert result.prompt_logprobs
        # A window's first token has no score.
        logprobs += [entry.logprob for entry in result.prompt_logprobs if entry]
    return math.exp(-statistics.mean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    model = parser.parse_args().model

    with Engine(model) as engine:
        windows = prose_windows(engine, TOKENS)
        wide = perplexity(engine, windows)
    print(f"perplexity {wide:.3f} as stored")
    for quantization in ("int8", "int4"):
        with Engine(model, quantization=quantization) as engine:
            narrow = perplexity(engine, windows)
        print(f"perplexity {narrow:.3f} in {quantization}: {narrow / wide - 1:+.2%}")


if __name__ == "__main__":
    main()
