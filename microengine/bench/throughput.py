"""Times an engine on a workload."""

import time

from ..api.engine import Engine
from ..errors import InvalidInputError
from .workloads import Workload


def tokens_per_second(engine: Engine, workload: Workload, repeat: int) -> float:
    """Runs the workload once, and returns its speed. `repeat` chooses the prompts."""
    prompts = workload.prompts(engine.vocab_size, repeat)
    params = workload.params()

    started = time.perf_counter()
    results = engine.generate(prompts, params, progress=False)
    seconds = time.perf_counter() - started

    for result, length in zip(results, workload.output_lengths, strict=True):
        output = result.outputs[0]
        if len(output.token_ids) != length:
            cause = output.error or f"max_model_len={engine.max_model_len} is too small"
            raise InvalidInputError(f"a request of the workload ended early: {cause}")
    return workload.tokens / seconds


def repeated_speeds(engine: Engine, workload: Workload, repeats: int) -> list[float]:
    """Runs the workload once to warm up, and returns the tokens/s of `repeats` more runs."""
    tokens_per_second(engine, workload, repeat=0)
    return [tokens_per_second(engine, workload, repeat) for repeat in range(1, repeats + 1)]
