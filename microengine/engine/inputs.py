"""Checks what a caller sends, and makes requests of it. Nothing invalid gets past here."""

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..chat.encoder import ChatOptions, RenderedChat
from ..chat.messages import Medium, Message
from ..chat.reply import ReplyPlan, ReplyReader
from ..errors import ContextLengthError, InvalidInputError
from ..sampling.grammar import GrammarCompiler
from ..sampling.params import SamplingParams
from ..sampling.token_ids import as_list, check_ids, token_ids
from ..scheduler.sequence import Media
from ..worker.startup import Started
from .abandonment import stop_if_abandoned
from .recipe import Recipe
from .request import Request

if TYPE_CHECKING:
    from .adapters import Adapter

Prompt = str | Sequence[int]
Conversation = Sequence[Message]
Recipes = dict[tuple[int, frozenset[int]], Recipe]  # by the identity of the params, and the EOS ids


class EncodedPrompt(NamedTuple):
    text: str | None  # None if it was given as ids or as messages
    token_ids: list[int]


class TokenizedChat(NamedTuple):
    token_ids: list[int]
    encoder_inputs: dict[str, Any]  # empty if it has no media
    plan: ReplyPlan | None


class _ChatIds(list[int]):
    """A conversation's token ids, with the embeddings of its media and the plan of its replies."""

    def __init__(self, ids: list[int], media: Media | None, plan: ReplyPlan | None) -> None:
        super().__init__(ids)
        self.media = media
        self.plan = plan


def options_for(options: ChatOptions, params: object, adapter: "Adapter | None") -> ChatOptions:
    """Adds what a request's parameters and adapter mean for its prompt."""
    own_encoder = adapter.chat.encoder if adapter else None
    form = params.structured_outputs if isinstance(params, SamplingParams) else None
    return options._replace(structured_outputs=form, encoder=options.encoder or own_encoder)


class Inputs:
    """Tokenises prompts and conversations for one engine. Any thread may use it."""

    def __init__(self, started: Started, block_size: int) -> None:
        checkpoint = started.checkpoint
        self.tokenizer = started.tokenizer
        self.chat = started.chat
        self.media = started.media
        self.vocab_size = checkpoint.vocab_size
        self.max_model_len = started.limits.max_model_len
        self.default_params = checkpoint.generation.default_params

        self._pool_tokens = started.limits.num_kv_blocks * block_size
        self._num_drawable = min(self.tokenizer.num_tokens, self.vocab_size)
        self._eos_token_ids = checkpoint.generation.eos_token_ids
        if self.tokenizer.eos_token_id is not None:
            self._eos_token_ids |= {self.tokenizer.eos_token_id}
        self._suppressed = checkpoint.generation.banned
        self._grammars: dict[frozenset[int], GrammarCompiler] = {}  # by their EOS ids

    def close(self) -> None:
        """Frees the media encoders' weights."""
        self.media = None

    def encode(
        self, prompt: Prompt, field: str = "prompt", *, add_special_tokens: bool = True
    ) -> list[int]:
        """Returns the ids of a text, or checks a list of ids. Errors call it `field`."""
        given = as_list(prompt)
        if not isinstance(given, str | list):
            message = f"{field} must be text or a list of token ids, got {reprlib.repr(given)}"
            raise InvalidInputError(message, "prompt")
        if given and isinstance(given, str):
            given = self.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        return self._checked(given, field, "prompt")

    def encode_all(
        self, prompts: Prompt | Sequence[Prompt], *, add_special_tokens: bool = True
    ) -> list[EncodedPrompt]:
        """Encodes one prompt or a list of them. A list of numbers is one prompt."""
        listed = as_list(prompts)
        if not _is_list_of_prompts(listed):
            listed = [listed]
        encoded = []
        for index, prompt in enumerate(listed):
            stop_if_abandoned()
            field = "prompt" if len(listed) == 1 else f"prompt {index}"
            ids = self.encode(prompt, field, add_special_tokens=add_special_tokens)
            encoded.append(EncodedPrompt(prompt if isinstance(prompt, str) else None, ids))
        return encoded

    def encode_chat(self, messages: Conversation, options: ChatOptions | None = None) -> list[int]:
        """Returns the ids of a conversation under the chat template, and encodes its media.

        Without `options`, its replies are not split into reasoning, text and calls.
        """
        return self.with_media(self.tokenize_chat(messages, options))

    def encode_unsplit_chat(self, messages: Conversation, options: ChatOptions) -> list[int]:
        """Does the same for replies whose reasoning and calls stay in their text."""
        return self.with_media(self.tokenize_chat(messages, options)._replace(plan=None))

    def tokenize_chat(self, messages: Conversation, options: ChatOptions | None) -> TokenizedChat:
        """Does the quick half of `encode_chat`, after which the prompt's length is known."""
        given = options or ChatOptions()
        media: list[Medium] | None = [] if self.media else None
        encoder = given.encoder or self.chat
        rendered = encoder.render(messages, given, media)
        stop_if_abandoned()
        plan = ReplyPlan(rendered, options, encoder.marker_ids) if options else None
        ids, inputs = self._tokenize_rendered(rendered, media, given)
        field = "the conversation, with its media," if media else "the conversation"
        return TokenizedChat(self._checked(ids, field, "messages"), inputs, plan)

    def with_media(self, chat: TokenizedChat) -> list[int]:
        """Does the other half, which runs the media's encoders."""
        embeddings = None
        if self.media and chat.encoder_inputs:
            embeddings = self.media.encode(chat.token_ids, chat.encoder_inputs, stop_if_abandoned)
        return _ChatIds(chat.token_ids, embeddings, chat.plan)

    def chat_ids(self, messages: Conversation, options: ChatOptions) -> list[int]:
        """Returns only the ids of a conversation, which need not fit the context."""
        media: list[Medium] | None = [] if self.media else None
        rendered = (options.encoder or self.chat).render(messages, options, media)
        ids, _ = self._tokenize_rendered(rendered, media, options)
        return ids

    def _tokenize_rendered(
        self, rendered: RenderedChat, media: list[Medium] | None, options: ChatOptions
    ) -> tuple[list[int], dict[str, Any]]:
        """Returns the ids, and the inputs of the media's encoders."""
        encoder = options.encoder or self.chat
        if self.media is None or not media:
            return encoder.tokenize(rendered, options.add_special_tokens), {}
        if options.add_special_tokens:
            raise InvalidInputError("add_special_tokens cannot go with media", "add_special_tokens")

        decoded = self.media.decode(media, stop_if_abandoned)
        inputs = self.media.process(rendered.escaped_text, decoded, stop_if_abandoned)
        ids = inputs["input_ids"][0].tolist()
        if rendered.escapes:  # the processor's tokenizer does not know them
            ids = encoder.tokenize(rendered._replace(escaped_text=self.tokenizer.decode(ids)))
        return ids, inputs

    def requests(
        self,
        prompt_token_ids: list[int],
        params: SamplingParams | None,
        param: str = "prompt",
        recipes: Recipes | None = None,
        adapter: "Adapter | None" = None,
    ) -> list[Request]:
        """Returns a request for each of the `n` choices, in order.

        A call with several prompts passes the same `recipes` for each, so that they share work.
        """
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            message = f"params must be a SamplingParams, got {reprlib.repr(params)}"
            raise InvalidInputError(message, "params")
        least_reply = 0 if params.max_tokens == 0 else 1
        self._require_room(len(prompt_token_ids), least_reply, "the prompt", param)
        stop_if_abandoned()

        media = None
        plan = None
        if isinstance(prompt_token_ids, _ChatIds):
            media = prompt_token_ids.media
            plan = prompt_token_ids.plan
        if recipes is None or (plan and plan.needs_grammar(params)):  # that follows its prompt
            recipes = {}
        eos_token_ids = self._eos_token_ids.union(adapter.chat.eos_token_ids if adapter else ())
        key = (id(params), eos_token_ids)
        if key not in recipes:
            check_ids(params, self.vocab_size)
            grammars = self._grammars.setdefault(
                eos_token_ids, GrammarCompiler(self.tokenizer, self._num_drawable, eos_token_ids)
            )
            recipes[key] = Recipe(
                params, plan, self.tokenizer, grammars, eos_token_ids, self._suppressed
            )
        recipe = recipes[key]

        requests = []
        for sampling in recipe.states(prompt_token_ids):
            reader = None
            if plan:
                reader = ReplyReader(plan, plan.expectation(params), self.tokenizer, params)
            requests.append(
                Request(
                    sampling, self.max_model_len, self.tokenizer, recipe.stop_ids, media, reader
                )
            )
        if adapter:
            adapter.apply_to(requests)
        return requests

    def _checked(self, ids: Sequence[Any], field: str, param: str) -> list[int]:
        if not ids:
            raise InvalidInputError(f"{field} is empty: it needs at least one token", param)
        self._require_room(len(ids), 0, field, param)
        return token_ids(ids, self.vocab_size, field, param)

    def _require_room(self, length: int, least_reply: int, field: str, param: str) -> None:
        if length + least_reply <= self.max_model_len:
            return
        message = (
            f"{field} has {length} tokens, but prompt and reply together must fit in "
            f"max_model_len={self.max_model_len}"
        )
        if self.max_model_len == self._pool_tokens:
            message += ", which is all that the KV pool holds"
        raise ContextLengthError(message, param)


def _is_list_of_prompts(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return not value or isinstance(as_list(value[0]), str | list)
