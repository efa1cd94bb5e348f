"""Turns conversations into prompts, through the chat template and the media's encoders."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..chat.encoder import ChatOptions
from ..chat.messages import Medium, Message
from ..chat.reply import ReplyPlan
from ..chat.tools import read_choice, read_tools
from ..core.sampling.params import SamplingParams
from ..errors import ContextLengthError, InvalidInputError
from ..hybrid_cache.breakpoints import find_breakpoints
from ..lora.registry import Adapter
from ..options import checked
from ..startup.load import LoadedModel
from ..threads.cancellation import raise_if_cancelled
from .inputs import EncodedPrompt, InputProcessor

Conversation = Sequence[Message]
Tools = Sequence[Mapping[str, Any]] | None
GivenChoice = str | Mapping[str, Any]
Variables = Mapping[str, Any] | None


class TokenizedChat(NamedTuple):
    token_ids: list[int]
    encoder_inputs: dict[str, Any]  # empty if it has no media
    plan: ReplyPlan | None
    breakpoints: Sequence[int] = ()


def chat_options(tools: Tools, tool_choice: GivenChoice, variables: Variables) -> ChatOptions:
    """Checks the keywords that go with messages."""
    return ChatOptions(
        tools=read_tools(tools),
        tool_choice=read_choice(tool_choice),
        variables=checked("chat_template_kwargs", variables or {}, dict[str, Any]),
    )


def options_for(options: ChatOptions, params: object, adapter: Adapter | None) -> ChatOptions:
    """Adds what a request's parameters and adapter mean for its prompt."""
    own_encoder = adapter.chat.encoder if adapter else None
    form = params.structured_outputs if isinstance(params, SamplingParams) else None
    return options._replace(structured_outputs=form, encoder=options.encoder or own_encoder)


class ChatProcessor:
    """Encodes conversations for one engine. It is thread-safe."""

    def __init__(self, loaded: LoadedModel, inputs: InputProcessor, variables: Variables) -> None:
        self.default_variables = variables or {}
        self.encoder = loaded.chat
        self.media = loaded.media
        self._inputs = inputs
        self._keeps_snapshots = bool(loaded.limits.num_snapshots)

    def encode(self, messages: Conversation, options: ChatOptions) -> EncodedPrompt:
        return self.with_media(self.tokenize(messages, options))

    def tokenize(
        self, messages: Conversation, options: ChatOptions, keeps_last: int | None = None
    ) -> TokenizedChat:
        """Does the quick half of `encode`, after which the prompt's length is known."""
        context = self._inputs.max_model_len
        # A message takes a token at least, and a template's time may grow with their square.
        if isinstance(messages, Sequence) and len(messages) > context:
            problem = f"has {len(messages)} messages, which cannot fit in max_model_len={context}"
            raise ContextLengthError(f"the conversation {problem}", "messages")
        chat = self.tokenize_any_length(messages, options)
        if keeps_last and len(chat.token_ids) > keeps_last:
            if chat.encoder_inputs:
                name = "truncate_prompt_tokens"
                raise InvalidInputError(f"{name} cannot cut a conversation with media", name)
            chat = chat._replace(token_ids=chat.token_ids[-keeps_last:])
        field = "the conversation, with its media," if chat.encoder_inputs else "the conversation"
        ids = self._inputs.checked_ids(chat.token_ids, field, "messages")
        breakpoints = []
        if self._keeps_snapshots:
            breakpoints = find_breakpoints(messages, options.blocks, ids, self._inputs.tokenizer)
        return chat._replace(token_ids=ids, breakpoints=breakpoints)

    def with_media(self, chat: TokenizedChat) -> EncodedPrompt:
        """Does the other half, which runs the media's encoders."""
        embeddings = None
        if self.media and chat.encoder_inputs:
            embeddings = self.media.encode(chat.token_ids, chat.encoder_inputs, raise_if_cancelled)
        return EncodedPrompt(chat.token_ids, None, embeddings, chat.plan, chat.breakpoints)

    def tokenize_any_length(self, messages: Conversation, options: ChatOptions) -> TokenizedChat:
        options = options.with_defaults(self.default_variables)
        media: list[Medium] | None = [] if self.media else None
        encoder = options.encoder or self.encoder
        rendered = encoder.render(messages, options, media)
        raise_if_cancelled()
        plan = ReplyPlan(rendered, options, encoder.marker_ids)
        if self.media is None or not media:
            return TokenizedChat(encoder.tokenize(rendered, options.add_special_tokens), {}, plan)
        if options.add_special_tokens:
            raise InvalidInputError("add_special_tokens cannot go with media", "add_special_tokens")

        decoded = self.media.decode(media, raise_if_cancelled)
        inputs = self.media.process(rendered.escaped_text, decoded, raise_if_cancelled)
        ids = inputs["input_ids"][0].tolist()
        if rendered.escapes:  # the processor's tokenizer does not know them
            text = self._inputs.tokenizer.decode(ids)
            ids = encoder.tokenize(rendered._replace(escaped_text=text))
        return TokenizedChat(ids, inputs, plan)
