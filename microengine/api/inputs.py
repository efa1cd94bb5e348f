"""Checks what a caller sends, and makes requests of it. Nothing invalid gets past here."""

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..chat.reply import ReplyPlan, ReplyReader
from ..core.request import Request
from ..core.sampling.params import SamplingParams
from ..core.scheduler.sequence import Media
from ..errors import ContextLengthError, InvalidInputError
from ..lora.registry import Adapter
from ..reply_rules.rules import RuleMaker
from ..startup.load import LoadedModel
from ..structured_output.compiler import CallGrammars, GrammarCompiler
from ..threads.cancellation import raise_if_cancelled
from ..threads.pools import ThreadPools
from .arguments import as_batch, as_list, check_ids, token_ids
from .compiled_params import CompiledSamplingParams, Vocabulary
from .output_processor import TextOutputProcessor

Prompt = str | Sequence[int]


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    text: str | None = None  # if it was given as text
    media: Media | None = None
    plan: ReplyPlan | None = None  # by which replies are split into reasoning, text and calls
    breakpoints: Sequence[int] = ()  # where other prompts may part from it


class Submission(NamedTuple):
    """One prompt of a call."""

    prompt: EncodedPrompt
    params: SamplingParams | None = None  # None stands for the model's defaults
    adapter: Adapter | None = None


class InputProcessor:
    """Encodes prompts, and makes their requests. It is thread-safe."""

    def __init__(self, loaded: LoadedModel, block_size: int, threads: ThreadPools) -> None:
        generation = loaded.checkpoint.generation
        self.tokenizer = loaded.tokenizer
        self.vocab_size = loaded.checkpoint.vocab_size
        self.max_model_len = loaded.limits.max_model_len
        self.default_params = generation.default_params

        eos_token_ids = generation.eos_token_ids
        if self.tokenizer.eos_token_id is not None:
            eos_token_ids |= {self.tokenizer.eos_token_id}
        size = min(self.tokenizer.num_tokens, self.vocab_size)
        rules = RuleMaker(self.tokenizer, self.vocab_size)
        self.vocabulary = Vocabulary(self.tokenizer, size, eos_token_ids, generation.banned, rules)
        self._pool_tokens = loaded.limits.num_kv_blocks * block_size
        self._compiler = GrammarCompiler(self.tokenizer, size, threads)

    def encode(
        self, prompt: Prompt, field: str = "prompt", *, add_special_tokens: bool = True
    ) -> EncodedPrompt:
        """Tokenises a text, or checks a list of ids. Errors call it `field`."""
        given = as_list(prompt)
        if not isinstance(given, str | list):
            message = f"{field} must be text or a list of token ids, got {reprlib.repr(given)}"
            raise InvalidInputError(message, "prompt")
        text = given if isinstance(given, str) else None
        if text:
            given = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return EncodedPrompt(self.checked_ids(given, field, "prompt"), text)

    def encode_all(
        self, prompts: Prompt | Sequence[Prompt], *, add_special_tokens: bool = True
    ) -> list[EncodedPrompt]:
        """Encodes one prompt or a list of them."""
        listed = as_batch(prompts, str, list)
        encoded = []
        for index, prompt in enumerate(listed):
            raise_if_cancelled()
            field = "prompt" if len(listed) == 1 else f"prompt {index}"
            encoded.append(self.encode(prompt, field, add_special_tokens=add_special_tokens))
        return encoded

    def requests(self, call: Sequence[Submission], param: str = "prompt") -> list[Request]:
        """Returns a request for each choice of each prompt, in order. They share what they can."""
        grammars: CallGrammars = {}
        compiled: dict[tuple[object, ...], CompiledSamplingParams] = {}
        requests = []
        for prompt, params, adapter in call:
            raise_if_cancelled()
            params = self._checked_params(params, len(prompt.token_ids), param)
            key = (id(params), prompt.plan, adapter)
            if key not in compiled:
                compiled[key] = self._compile(params, prompt.plan, adapter, grammars)
            for sampling in compiled[key].states(prompt.token_ids, prompt.plan):
                reader = ReplyReader(prompt.plan, self.tokenizer, params) if prompt.plan else None
                output = TextOutputProcessor(sampling, self.tokenizer, reader)
                stop_ids = compiled[key].stop_ids
                request = Request(sampling, self.max_model_len, stop_ids, output, prompt.media)
                request.breakpoints = prompt.breakpoints
                if adapter:
                    adapter.apply_to(request)
                requests.append(request)
        return requests

    def checked_ids(self, ids: Sequence[Any], field: str, param: str) -> list[int]:
        if not ids:
            raise InvalidInputError(f"{field} is empty: it needs at least one token", param)
        self._require_room(len(ids), 0, field, param)
        return token_ids(ids, self.vocab_size, field, param)

    def _checked_params(self, params: object, prompt_length: int, param: str) -> SamplingParams:
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            message = f"params must be a SamplingParams, got {reprlib.repr(params)}"
            raise InvalidInputError(message, "params")
        self._require_room(prompt_length, 0 if params.max_tokens == 0 else 1, "the prompt", param)
        return params

    def _compile(
        self,
        params: SamplingParams,
        plan: ReplyPlan | None,
        adapter: Adapter | None,
        grammars: CallGrammars,
    ) -> CompiledSamplingParams:
        check_ids(params, self.vocab_size)
        vocabulary = self.vocabulary
        if adapter:
            eos_token_ids = vocabulary.eos_token_ids | adapter.chat.eos_token_ids
            vocabulary = vocabulary._replace(eos_token_ids=eos_token_ids)
        grammar = None
        if params.structured_outputs or (plan and plan.needs_grammar(params)):
            grammar = self._compiler.for_request(params, plan, vocabulary.eos_token_ids, grammars)
        return CompiledSamplingParams(params, vocabulary, grammar)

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
