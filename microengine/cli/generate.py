"""`microengine generate`."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..config import EngineConfig, Options, pick
from ..errors import InvalidInputError
from ..sampling.params import SamplingParams
from ..text.encoding import decode_text


class GenerateOptions(Options, frozen=True, kw_only=True):
    prompt: Annotated[
        str | None, Meta(description="the text to continue (default: standard input)")
    ] = None
    chat: Annotated[
        bool, Meta(description="send the prompt as a user's message, through the chat template")
    ] = False
    input: Annotated[
        str | None, Meta(description="a file of prompts: text, JSON Lines, or an OpenAI batch")
    ] = None
    input_format: Annotated[
        Literal["auto", "text", "json"], Meta(description="how to read that file")
    ] = "auto"
    output: Annotated[str | None, Meta(description="the JSON Lines file for its replies")] = None
    resume: Annotated[
        bool, Meta(description="go on with an output file that was left unfinished")
    ] = False


def escape_unprintable() -> None:
    """A model may write characters that the locale lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def generate(values: dict[str, Any]) -> int:
    """Continue a prompt and print the reply as it comes, or answer a file of prompts."""
    options = GenerateOptions(**pick(values, GenerateOptions))
    if options.input or options.output or options.resume or options.input_format != "auto":
        if not (options.input and options.output) or options.prompt is not None:
            raise InvalidInputError(
                "a file of prompts needs both --input and --output, and no --prompt", "input"
            )
        from .batch import run_batch

        config, sampling = EngineConfig(**pick(values, EngineConfig)), pick(values, SamplingParams)
        files = Path(options.input), Path(options.output)
        return run_batch(
            *files,
            config,
            sampling,
            form=options.input_format,
            chat=options.chat,
            resume=options.resume,
        )
    prompt = options.prompt
    if prompt is None and not sys.stdin.isatty():
        prompt = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not prompt:
        raise InvalidInputError(
            "the prompt is empty: give --prompt TEXT, or pipe text in", "prompt"
        )

    escape_unprintable()

    from ..engine.engine import Engine

    with Engine(**pick(values, EngineConfig)) as engine:
        params = engine.default_params.replace(**pick(values, SamplingParams))
        for delta in engine.stream(
            [{"role": "user", "content": prompt}] if options.chat else prompt, params
        ):
            if params.n == 1 and params.logprobs is None and params.prompt_logprobs is None:
                print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
            else:  # plain text has no place for them
                print(msgspec.json.encode(delta).decode(), flush=True)
            if delta.error:
                print(f"microengine: error: {delta.error}", file=sys.stderr)
                return 1
    return 0
