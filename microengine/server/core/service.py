"""Checks a spec, and makes a generation of it."""

import contextlib
import re
import reprlib
from collections.abc import Iterator, Sequence

from ...engine.courier import Observer
from ...engine.inputs import EncodedPrompt
from ...engine.request import Request
from ...engine.serving import ServingEngine
from ...errors import ContextLengthError, InvalidInputError
from ...sampling.params import SamplingParams
from ..errors import UnknownModelError
from ..limits import MAX_CHOICES, check_limits
from .generation import Generation
from .specs import ChatSpec, CompletionSpec, FieldNames, Sampling


class Service:
    """A model as the protocols see it. It knows nothing of HTTP, so batch files use it too.

    `complete` and `chat` check everything, so that a call is refused before a status is sent.
    They may take a while: call them off the event loop.
    """

    def __init__(
        self,
        engine: ServingEngine,
        model_name: str,
        *,
        sampling_defaults: Sampling | None = None,
        observer: Observer | None = None,
    ) -> None:
        """`sampling_defaults` holds options for the specs that leave them out.

        `observer` sees every delta of every generation.
        """
        self.model_name = model_name
        self.inputs = engine.inputs
        self._engine = engine
        self._sampling_defaults = sampling_defaults or {}
        self._observer = observer

    def check_model(self, name: str | None) -> None:
        """Refuses a call that names another model. A call may also name none."""
        if name not in (None, self.model_name):
            message = f"model {reprlib.repr(name)} is not served here; use {self.model_name!r}"
            raise UnknownModelError(message, "model")

    def complete(self, spec: CompletionSpec) -> Generation:
        default_max_tokens = spec.default_max_tokens
        min_tokens = spec.sampling.get("min_tokens")
        if isinstance(min_tokens, int):
            default_max_tokens = max(default_max_tokens, min_tokens)

        with _naming(spec.field_names):
            check_limits(spec.sampling)
            _check_prompt_count(spec.prompts)
            prompts = self.inputs.encode_all(
                spec.prompts, add_special_tokens=spec.add_special_tokens
            )
            requests = self._requests(prompts, spec.sampling, default_max_tokens, param="prompt")
        return Generation(self._engine, prompts, requests, self._observer)

    def chat(self, spec: ChatSpec) -> Generation:
        with _naming(spec.field_names):
            check_limits(spec.sampling)
            check_limits({"tools": [tool.declaration for tool in spec.options.tools]})
            token_ids = self.inputs.encode_chat(spec.messages, spec.options)
            prompts = [EncodedPrompt(text=None, token_ids=token_ids)]
            requests = self._requests(prompts, spec.sampling, spec.default_max_tokens, "messages")
        return Generation(self._engine, prompts, requests, self._observer)

    def _requests(
        self,
        prompts: Sequence[EncodedPrompt],
        sampling: Sampling,
        default_max_tokens: int | None,
        param: str,
    ) -> list[Request]:
        """Makes a request for each choice of each prompt. `param` names the prompts in errors."""
        options = {"max_tokens": default_max_tokens, **self._sampling_defaults, **sampling}
        params = self.inputs.default_params.replace(**options)

        num_choices = len(prompts) * params.n
        if num_choices > MAX_CHOICES:
            message = f"prompts times n is limited to {MAX_CHOICES}, got {num_choices}"
            raise InvalidInputError(message, "n")

        requests = []
        for prompt in prompts:
            requests += self.inputs.requests(prompt.token_ids, params, param)

        # A default is cut to fit the context, but a length that was asked for has to fit.
        if "max_tokens" in sampling:
            self._check_reply_fits(prompts, params)
        return requests

    def _check_reply_fits(self, prompts: Sequence[EncodedPrompt], params: SamplingParams) -> None:
        longest = max(len(prompt.token_ids) for prompt in prompts)
        limit = self.inputs.max_model_len
        if longest + (params.max_tokens or 0) > limit:
            raise ContextLengthError(
                f"the prompt has {longest} tokens and max_tokens is {params.max_tokens}, "
                f"but together they must fit in max_model_len={limit}",
                "max_tokens",
            )


@contextlib.contextmanager
def _naming(names: FieldNames) -> Iterator[None]:
    """Makes an error name the field that the client sent."""
    try:
        yield
    except InvalidInputError as error:
        ours = re.match(r"\w*", error.param or "")
        if not ours or ours.group() not in names:
            raise
        theirs = names[ours.group()]
        message = re.sub(rf"\b{ours.group()}\b(\[\d+\][\w.\[\]]*)?", theirs, str(error))
        raise type(error)(message, theirs) from None


def _check_prompt_count(prompts: str | Sequence[object]) -> None:
    """Refuses too many prompts before time is spent on tokenising them."""
    is_one_prompt = isinstance(prompts, str) or isinstance(prompts[0], int)
    if not is_one_prompt and len(prompts) > MAX_CHOICES:
        message = f"prompt is limited to {MAX_CHOICES} prompts, got {len(prompts)}"
        raise InvalidInputError(message, "prompt")
