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
_HELP = """\
Enter sends a message, and Alt-Enter starts a new line. Pasted text is one message.
Up and Down recall earlier messages.
Ctrl-C stops a reply or clears the line, and keeps the conversation.
/clear  forgets the conversation
/help   shows this
/exit   leaves, as Ctrl-D does"""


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

    Ctrl-C stops a reply, /help lists the keys and commands, and Ctrl-D leaves.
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
        for text in _typed_messages() if sys.stdin.isatty() else _piped_lines():
            match text.strip():
                case "/clear":
                    conversation.clear()
                case "/help":
                    print(_HELP, file=sys.stderr)
                case "/exit":
                    break
                case "":
                    pass
                case _:
                    conversation.ask(text)
    return 0


def _piped_lines() -> Iterator[str]:
    return (line.rstrip("\r\n") for line in sys.stdin)


def _typed_messages() -> Iterator[str]:
    """The history stays in memory, so nothing that was typed is written to a file."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    output = create_output(always_prefer_tty=True)  # so that a pipe gets only the replies
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    print("Type a message, or /help.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                yield session.prompt()
