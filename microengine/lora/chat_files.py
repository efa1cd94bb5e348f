"""Reads the chat template that a LoRA adapter was trained with, and the tokens that end a turn."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from ..chat.encoder import ChatEncoder, Sources, check_template, read_template
from ..errors import InvalidInputError, ModelLoadError
from ..models.generation import read_eos_token_ids
from ..options import checked
from ..text.tokenizer import Tokenizer
from ..weights.files import Json, read_json
from ..weights.folder import GENERATION_FILE, TEMPLATE_FILE, TOKENIZER_SETTINGS_FILE


class AdapterChat(NamedTuple):
    encoder: ChatEncoder | None = None  # None leaves chats to the model's template
    eos_token_ids: frozenset[int] = frozenset()  # besides the model's


class _Named(msgspec.Struct):
    name: str
    template: str


def read_adapter_chat(folder: Path, tokenizer: Tokenizer, *, with_template: bool) -> AdapterChat:
    settings = _read_if_present(folder / TOKENIZER_SETTINGS_FILE)
    named = {name: text for name in ("bos_token", "eos_token") if (text := _text(settings, name))}
    eos_token_ids = read_eos_token_ids(str(folder), [_read_if_present(folder / GENERATION_FILE)])
    eos_token_id = tokenizer.backend.token_to_id(named.get("eos_token", ""))
    if eos_token_id is not None:
        eos_token_ids |= {eos_token_id}
    if any(not 0 <= each < tokenizer.num_tokens for each in eos_token_ids):
        raise ModelLoadError(f"the adapter {folder} has an eos_token_id that is no token", "lora")

    try:
        sources = _templates(folder, settings) if with_template else None
    except InvalidInputError as error:
        raise ModelLoadError(f"the adapter {folder}: {error}", "lora") from None
    encoder = ChatEncoder(tokenizer, sources, named) if sources else None
    return AdapterChat(encoder, eos_token_ids)


def _templates(folder: Path, settings: Json) -> Sources | None:
    """transformers prefers the file to the setting, which may be a list of named templates."""
    if (folder / TEMPLATE_FILE).is_file():
        return read_template(str(folder / TEMPLATE_FILE))
    given = checked("chat_template", settings.get("chat_template"), str | list[_Named] | None)
    if isinstance(given, list):
        return {each.name: check_template(each.template) for each in given}
    return check_template(given) if given else None


def _text(settings: Json, name: str) -> str | None:
    """Older files hold a token as an object."""
    token = settings.get(name)
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read_if_present(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}
