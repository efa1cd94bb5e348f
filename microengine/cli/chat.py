"""`microengine chat`."""

import contextlib
import sys
from typing import Annotated, Any

from msgspec import Meta

from ..config import EngineConfig, Options, pick
from ..errors import InvalidInputError
from ..sampling.params import SamplingParams
from .generate import escape_unprintable


class ChatCommandOptions(Options, frozen=True, kw_only=True):
    system: Annotated[str | None, Meta(description="a system message")] = None


def chat(values: dict[str, Any]) -> int:
    """Talk with a model. Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves."""
    options, sampling = (
        ChatCommandOptions(**pick(values, ChatCommandOptions)),
        pick(values, SamplingParams),
    )
    if unshown := sorted(sampling.keys() & {"n", "logprobs", "prompt_logprobs"}):
        raise InvalidInputError(f"chat cannot show {unshown[0]}: use generate", unshown[0])
    escape_unprintable()
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing

    from ..engine.engine import Engine

    opening = [{"role": "system", "content": options.system}] if options.system else []
    messages = list(opening)
    with Engine(**pick(values, EngineConfig)) as engine:
        params = engine.default_params.replace(**{"max_tokens": None} | sampling)
        while True:
            try:
                line = input("> " if interactive else "")
            except EOFError:
                return 0
            if line.strip() == "/clear":
                messages = list(opening)
            elif line.strip():
                asked, reply = [*messages, {"role": "user", "content": line}], ""
                try:
                    with (
                        contextlib.suppress(KeyboardInterrupt),
                        contextlib.closing(engine.stream(asked, params)) as stream,
                    ):
                        for delta in stream:
                            reply += delta.text
                            print(delta.text, end="", flush=True)
                            if delta.error:
                                raise InvalidInputError(delta.error)
                    messages = [*asked, {"role": "assistant", "content": reply}]
                    print(flush=True)
                except InvalidInputError as error:
                    print(f"microengine: error: {error} (/clear starts afresh)", file=sys.stderr)
