"""`microengine chat`: a conversation in the terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from ..config import EngineConfig
from ..core.sampling.params import SamplingParams
from ..errors import InvalidInputError
from ..options import Options, pick
from .console import escape_unprintable, print_delta, print_error

if TYPE_CHECKING:
    from ..api.engine import Engine

_OPTIONS_IT_CANNOT_SHOW = ("logprobs", "n", "prompt_logprobs")


class ChatCommandOptions(Options, frozen=True, kw_only=True):
    """The options that only `chat` has."""

    system: Annotated[str | None, Meta(description="a system message")] = None


class _Conversation:
    """The messages so far, and the engine that answers the next one."""

    def __init__(self, engine: "Engine", params: SamplingParams, system: str | None) -> None:
        self._engine = engine
        self._params = params
        self._system = system
        self._messages: list[dict[str, str]] = []
        self.clear()

    def clear(self) -> None:
        """Forgets everything but the system message."""
        self._messages = []
        if self._system:
            self._messages.append({"role": "system", "content": self._system})

    def ask(self, text: str) -> None:
        """Prints the reply to a user's message, and remembers both unless the reply fails."""
        messages = [*self._messages, {"role": "user", "content": text}]
        try:
            reply = self._print_reply(messages)
        except InvalidInputError as error:
            print_error(f"{error} (/clear starts afresh)")
            return
        self._messages = [*messages, {"role": "assistant", "content": reply}]

    def _print_reply(self, messages: list[dict[str, str]]) -> str:
        """Prints the reply as it comes, until it ends or Ctrl-C stops it, and returns it."""
        reply = ""
        with (
            contextlib.suppress(KeyboardInterrupt),
            contextlib.closing(self._engine.stream(messages, self._params)) as deltas,
        ):
            for delta in deltas:
                reply += delta.text
                print_delta(delta)
                if delta.error:
                    raise InvalidInputError(delta.error)
        print(flush=True)
        return reply


def chat(values: dict[str, Any]) -> int:
    """Talk with a model.

    Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves.
    """
    options = ChatCommandOptions(**pick(values, ChatCommandOptions))
    sampling = {"max_tokens": None} | pick(values, SamplingParams)
    for name in _OPTIONS_IT_CANNOT_SHOW:
        if name in sampling:
            raise InvalidInputError(f"chat cannot show {name}: use generate", name)
    escape_unprintable()

    from ..api.engine import Engine

    with Engine(**pick(values, EngineConfig)) as engine:
        params = engine.default_params.replace(**sampling)
        conversation = _Conversation(engine, params, options.system)
        for line in _typed_lines():
            if line.strip() == "/clear":
                conversation.clear()
            elif line.strip():
                conversation.ask(line)
    return 0


def _typed_lines() -> Iterator[str]:
    """Yields the lines of standard input. A terminal gets a prompt sign and line editing."""
    sign = ""
    if sys.stdin.isatty():
        sign = "> "
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - importing it gives input() line editing

    with contextlib.suppress(EOFError):
        while True:
            yield input(sign)
