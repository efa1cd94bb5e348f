import contextlib
import functools
import random
import time

import psutil
import pytest

from microengine import Engine, ModelLoadError, SamplingParams
from microengine.api import internals
from microengine.api.inputs import EncodedPrompt, Submission
from microengine.core.sampling.masks import BannedTokens, Masks
from microengine_kernels import available_instruction_sets

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
GRANITE_3 = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
INSTRUCTION_SETS = available_instruction_sets()
ALL_KERNELS = [*INSTRUCTION_SETS, "reference"]
PLAIN = {
    "speculation": "off",
    "enable_prefix_caching": False,
}  # every token is computed, one a step


def greedy(max_tokens, **extra):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **extra)


def random_prompts(lengths, vocab_size=256, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def replies(engine, prompts, params):
    return [result.outputs[0] for result in engine.generate(prompts, params)]


def reply(engine, prompt, params):
    return replies(engine, [prompt], params)[0]


def make_requests(engine, prompt, params, listener=lambda delta: None):
    """The requests of one call, for a test that steps the core itself."""
    requests = engine.internals.inputs.requests([Submission(EncodedPrompt(list(prompt)), params)])
    for request in requests:
        request.listener = listener
    return requests


def submit(engine, *arguments):
    requests = make_requests(engine, *arguments)
    engine.internals.core.submit(requests)
    return requests


def masks_for(params, size):
    if not (params.allowed_token_ids or params.min_tokens):
        return None
    return Masks(params, size, frozenset(params.stop_token_ids), BannedTokens())


def use_clock(monkeypatch, clock):
    """Engines that start from now on read the time from `clock`."""
    timed = functools.partial(internals.make_core, clock=clock)
    monkeypatch.setattr(internals, "make_core", timed)


def is_idle(engine):
    stats = engine.stats()
    return stats["free_blocks"] == stats["total_blocks"]


def count_steps(engine):
    return sum(engine.stats()["steps"].values())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def descendants(text, process=None):
    """The live processes below `process` whose command line holds `text`."""
    found = []
    for child in (process or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (text in " ".join(child.cmdline()))
    return found


def assert_load_refused(model, cause, **options):
    with pytest.raises(ModelLoadError, match=cause) as raised:
        Engine(model, **options)
    assert "\n" not in str(raised.value)
