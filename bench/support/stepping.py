"""Makes requests for a benchmark that runs an engine's steps itself."""

from collections.abc import Callable

from microengine import CompletionOutput, Engine, SamplingParams
from microengine.api.inputs import EncodedPrompt, Submission
from microengine.core.request import Request


def make_request(engine: Engine, prompt: list[int], params: SamplingParams) -> Request:
    (request,) = engine.internals.inputs.requests([Submission(EncodedPrompt(prompt), params)])
    request.listener = lambda _: None
    return request


def submit(
    engine: Engine,
    prompt: list[int],
    params: SamplingParams,
    listener: Callable[[CompletionOutput], None] = lambda _: None,
) -> Request:
    request = make_request(engine, prompt, params)
    request.listener = listener
    engine.internals.core.submit([request])
    return request
