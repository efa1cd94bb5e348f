"""What a chat prompt expects of its replies, and the reading of one of them token by token."""

from typing import NamedTuple

from ..core.sampling.params import SamplingParams
from ..outputs import ToolCall, join_calls
from ..structured_output.schemas import Json
from ..text.stop_strings import StopStrings, without
from ..text.tokenizer import Tokenizer
from .encoder import ChatOptions, RenderedChat
from .forms import REASONING_FORMATS
from .grammar import reply_grammar
from .parser import ParserConfig, Piece, Reasoning, ReplyParser
from .tools import Tool, ToolChoice

_PROMPT_ENDING = 256  # characters, which hold a thought's marker and the whitespace after it


class ReplyPlan:
    """The parts that the replies to one prompt may have."""

    def __init__(
        self, prompt: RenderedChat, options: ChatOptions, marker_ids: frozenset[int]
    ) -> None:
        self.choice: ToolChoice = options.tool_choice
        self.tools: list[Tool] = list(self.choice.among(options.tools))
        self.marker_ids = marker_ids
        self.starts_text = not options.continue_final_message
        self._form = prompt.form

        ending = prompt.text[-_PROMPT_ENDING:].rstrip()
        opened = next((each for each in REASONING_FORMATS if ending.endswith(each.opening)), None)
        self.is_thinking = opened is not None and options.add_generation_prompt
        self.thought = opened if self.is_thinking else prompt.thought
        if not self.starts_text and not self.is_thinking:
            self.thought = None
        self.may_think = self.thought is not None and not ending.endswith(self.thought.closing)
        self.skips_thought = self.may_think and prompt.thinking_is_off
        self.forbids_calls = bool(options.tools) and not self.tools

        # A template's own switch is enough for a reply of any text.
        is_told = prompt.has_thinking_switch and not self.is_thinking
        self._limits_text = self.forbids_calls or (self.skips_thought and not is_told)
        choice = self.choice
        is_limited = choice.mode == "required" or not choice.parallel or choice.names is not None
        self.enforces_calls = any(is_limited or tool.strict for tool in self.tools)

    def parser_config(self, params: SamplingParams) -> ParserConfig:
        return ParserConfig(
            self.thought,
            self._form,
            {tool.name: tool.parameters for tool in self.tools},
            is_thinking=self.is_thinking,
            # What looks like a call within an answer of a set form is a part of that answer.
            calls_stand_alone=params.structured_outputs is not None and self.choice.mode == "auto",
        )

    def needs_grammar(self, params: SamplingParams) -> bool:
        """Returns whether a grammar must hold the whole reply, and not only an answer."""
        if params.structured_outputs is not None:
            return bool(self.tools or self.may_think)
        return self.enforces_calls or self._limits_text

    def grammar(self, params: SamplingParams, answer: Json | None) -> str:
        return reply_grammar(
            self.parser_config(params),
            self.tools,
            self.choice,
            answer,
            may_think=self.may_think,
            skips_thought=self.skips_thought,
            forbids_calls=self.forbids_calls,
        )


class Parts(NamedTuple):
    """What one token turned out to add."""

    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class ReplyReader:
    """Splits one reply into its parts. Only the text is searched for stop strings."""

    def __init__(self, plan: ReplyPlan, tokenizer: Tokenizer, params: SamplingParams) -> None:
        config = plan.parser_config(params)
        self._parser = ReplyParser(config)
        self._is_plain = config.thought is None and not config.schemas
        self._may_drop_space = plan.starts_text and tokenizer.drops_leading_space
        self._marker_ids = frozenset() if self._is_plain else plan.marker_ids
        self._has_grammar = params.structured_outputs is not None
        self._unwanted: set[str] = set()  # special tokens that the parser has had to see
        self._in_stops: set[str] = set()  # those that the search for stop strings must see

    @property
    def is_thinking(self) -> bool:
        return self._parser.is_thinking

    @property
    def ends_in_calls(self) -> bool:
        """Whether the reply has calls, and none of them broke off."""
        return 0 < self._parser.num_calls == self._parser.num_whole_calls

    def skip(self, token: int, data: bytes, stops: StopStrings) -> bool:
        """Takes a special token that the text leaves out. Returns whether to push it anyway."""
        is_marker = token in self._marker_ids
        if is_marker and self._has_grammar:  # which has counted it as text
            return True
        if stops.skip(data):
            self._in_stops.add(data.decode())
            return True
        if is_marker:
            self._unwanted.add(data.decode())
        return is_marker

    def push(self, text: str, stops: StopStrings, last: bool, may_stop: bool) -> Parts:
        """Takes a token's text. `stops` is given what is neither reasoning nor a call."""
        if self._may_drop_space and text:
            self._may_drop_space = False
            text = text.removeprefix(" ")
        if self._is_plain:
            return Parts("", stops.push(text, last=last, may_stop=may_stop), ())

        return self._parts(self._parser.push(text, last=last), stops, last, may_stop)

    def _parts(self, pieces: list[Piece], stops: StopStrings, last: bool, may_stop: bool) -> Parts:
        reasoning = ""
        text = ""
        calls = []
        for piece in pieces:
            if isinstance(piece, Reasoning):
                reasoning += without(piece.text, self._unwanted | self._in_stops)
            elif isinstance(piece, ToolCall):
                text += stops.push("", last=True, may_stop=False)
                calls.append(piece)
            else:
                text += stops.push(without(piece, self._unwanted), may_stop=may_stop)
                if stops.matched_stop:
                    break
        if last and not stops.matched_stop:
            text += stops.push("", last=True, may_stop=False)
        return Parts(reasoning, text, join_calls(calls))
