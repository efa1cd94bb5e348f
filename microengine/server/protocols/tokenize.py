"""vLLM's `POST /tokenize` and `POST /detokenize`, which answer without running the model."""

from typing import Any, ClassVar

from msgspec import field

from ...api.arguments import token_ids
from ...chat.encoder import ChatOptions
from ...chat.tools import read_tools
from ...errors import InvalidInputError
from ..limits import MAX_DETOKENIZED
from ..service.service import Service
from ..service.specs import ChatSpec
from ..wire import Json
from .body import Body, parse_body
from .openai_body import IGNORED, UNSUPPORTED

_UNSUPPORTED = UNSUPPORTED | {"return_token_ids": (False,), "return_tokens_as_token_ids": (False,)}


class TokenizeBody(Body, kw_only=True):
    ignored: ClassVar = IGNORED
    unsupported: ClassVar = _UNSUPPORTED

    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt
    messages: list[Any] | None = None
    tools: list[Json] = field(default_factory=list)
    documents: list[Json] = field(default_factory=list)
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = field(default_factory=dict)


class DetokenizeBody(Body, kw_only=True):
    ignored: ClassVar = IGNORED
    unsupported: ClassVar = _UNSUPPORTED

    tokens: list[int]


def tokenize(service: Service, raw: object) -> Json:
    body = parse_body(raw, TokenizeBody)
    service.check_model(body.model)

    inputs = service.inputs
    if body.prompt is not None and body.messages is None:
        tokens = inputs.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        options = ChatOptions(
            tools=read_tools(body.tools),
            documents=body.documents,
            variables=body.chat_template_kwargs,
            reasoning_effort=body.reasoning_effort,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        spec = ChatSpec(model=body.model, messages=body.messages, options=options, sampling={})
        tokens = service.chat_ids(spec)
    else:
        raise InvalidInputError("give either prompt or messages", "prompt")
    return {"count": len(tokens), "max_model_len": inputs.max_model_len, "tokens": tokens}


def detokenize(service: Service, raw: object) -> Json:
    # This comes first, since parsing would check and copy every id.
    given = raw.get("tokens") if isinstance(raw, dict) else None
    limit = max(MAX_DETOKENIZED, service.inputs.max_model_len)
    if isinstance(given, list) and len(given) > limit:
        raise InvalidInputError(f"tokens is limited to {limit}, got {len(given)}", "tokens")

    body = parse_body(raw, DetokenizeBody)
    service.check_model(body.model)
    tokens = token_ids(body.tokens, service.inputs.vocab_size, "tokens")
    return {"prompt": service.inputs.tokenizer.decode(tokens)}
