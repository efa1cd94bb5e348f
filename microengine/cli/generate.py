"""`microengine generate`: answers one prompt, or a file of them."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..config import EngineConfig
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError
from ..options import Options, pick
from ..outputs import CompletionOutput
from ..text.encoding import decode_text
from .console import escape_unprintable, print_delta, print_error
from .jobs.output import open_output


class GenerateOptions(Options, frozen=True, kw_only=True):
    """Where `generate` takes its prompts from, and where the replies go."""

    prompt: Annotated[
        str | None, Meta(description="the text to continue (default: standard input)")
    ] = None
    chat: Annotated[
        bool, Meta(description="send the prompt as a user's message, through the chat template")
    ] = False
    input: Annotated[
        str | None, Meta(description="a file of prompts: text, CSV, JSON Lines, or an OpenAI batch")
    ] = None
    input_format: Annotated[
        Literal["auto", "text", "json", "csv", "tsv"], Meta(description="how to read that file")
    ] = "auto"
    prompt_template: Annotated[
        str | None, Meta(description="makes each prompt from that file's columns: 'Sum up: {text}'")
    ] = None
    output: Annotated[str | None, Meta(description="the JSON Lines file for its replies")] = None
    resume: Annotated[
        bool, Meta(description="go on with an output file that was left unfinished")
    ] = False


def generate(values: dict[str, Any]) -> int:
    """Continue a prompt and print the reply as it comes, or answer a file of prompts."""
    options = GenerateOptions(**pick(values, GenerateOptions))
    names_files = options.input or options.output or options.input_format != "auto"
    if names_files or options.resume or options.prompt_template is not None:
        return _answer_file(options, values)
    return _answer_prompt(options, values)


def _answer_file(options: GenerateOptions, values: dict[str, Any]) -> int:
    if not options.input or not options.output or options.prompt is not None:
        message = "a file of prompts needs both --input and --output, and no --prompt"
        raise InvalidInputError(message, "input")

    with open_output(Path(options.output)) as output:
        from .jobs.run import Job, run_job  # it takes seconds, so the lock comes first

        job = Job(
            input=Path(options.input),
            input_format=options.input_format,
            config=EngineConfig(**pick(values, EngineConfig)),
            sampling=pick(values, SamplingParams),
            chat=options.chat,
            resume=options.resume,
            prompt_template=options.prompt_template,
        )
        return run_job(job, output)


def _answer_prompt(options: GenerateOptions, values: dict[str, Any]) -> int:
    text = _read_prompt(options)
    prompt = [{"role": "user", "content": text}] if options.chat else text
    escape_unprintable()

    from ..api.engine import Engine

    with Engine(**pick(values, EngineConfig)) as engine:
        params = engine.default_params.replace(**pick(values, SamplingParams))
        return _print_reply(engine.stream(prompt, params), params)


def _read_prompt(options: GenerateOptions) -> str:
    prompt = options.prompt
    if prompt is None and not sys.stdin.isatty():
        prompt = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not prompt:
        message = "the prompt is empty: give --prompt TEXT, or pipe text in"
        raise InvalidInputError(message, "prompt")
    return prompt


def _print_reply(deltas: Iterable[CompletionOutput], params: SamplingParams) -> int:
    """Prints each delta as it comes, and returns the exit status."""
    # Plain text has no place for several choices or for logprobs.
    as_json = params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None

    for delta in deltas:
        if as_json:
            print(msgspec.json.encode(delta).decode(), flush=True)
        else:
            print_delta(delta)
            if delta.finish_reason:
                print(flush=True)

        if delta.error:
            print_error(delta.error)
            return 1
    return 0
