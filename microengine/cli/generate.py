"""`microengine generate`."""

import io
import sys
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..config import EngineConfig
from ..errors import InvalidInputError
from ..options import Options
from ..sampling.params import SamplingParams
from .flags import decode_text, pick


class GenerateOptions(Options, frozen=True, kw_only=True):
    prompt: Annotated[str | None, Meta(description="the text to continue (default: standard input)")] = None
    chat: Annotated[bool, Meta(description="send the prompt as a user's message, through the chat template")] = False


def generate(values: dict[str, Any]) -> int:
    """Continue a prompt, and print the reply as it comes."""
    options = GenerateOptions(**pick(values, GenerateOptions))
    prompt = options.prompt
    if prompt is None and not sys.stdin.isatty():
        prompt = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not prompt:
        raise InvalidInputError("the prompt is empty: give --prompt TEXT, or pipe text in", "prompt")

    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")

    from ..engine import Engine

    with Engine(**pick(values, EngineConfig)) as engine:
        params = engine.default_params.replace(**pick(values, SamplingParams))
        for delta in engine.stream([{"role": "user", "content": prompt}] if options.chat else prompt, params):
            if params.n == 1 and params.logprobs is None and params.prompt_logprobs is None:
                print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
            else:  # plain text has no place for them
                print(msgspec.json.encode(delta).decode(), flush=True)
            if delta.error:
                print(f"microengine: error: {delta.error}", file=sys.stderr)
                return 1
    return 0
