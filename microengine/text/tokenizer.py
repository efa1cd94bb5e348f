"""Text to ids, and ids to bytes."""

import json
import math
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..errors import ContextLengthError, InvalidInputError, ModelLoadError, one_line

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def require_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(
            f"{field} is not valid Unicode: a lone surrogate at index {error.start}", field
        ) from None


def _decoder_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))


class Tokenizer:
    """Safe to share between threads: unlike transformers' wrapper, it never reconfigures its backend."""

    def __init__(self, folder: Path, config: PreTrainedConfig | None = None) -> None:
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, local_files_only=True
            )
            self.backend = self.pretrained.backend_tokenizer
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise ModelLoadError(
                f"cannot load the tokenizer in {folder}: {one_line(error)}", "model"
            ) from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self._added = self.backend.get_added_tokens_decoder()
        self.special_tokens = {
            index: token for index, token in self._added.items() if token.special
        }
        self.eos_token_id: int | None = self.pretrained.eos_token_id
        vocabulary = self.backend.get_vocab()
        ids = set(vocabulary.values())
        self._longest_token = max(map(len, vocabulary))
        self._most_characters = math.inf
        self.num_tokens: int = 1 + max(ids)
        self.missing_ids = [token for token in range(self.num_tokens) if token not in ids]
        decoder = self.backend.decoder
        self._decoders = _decoder_types(json.loads(decoder.__getstate__())) if decoder else set()
        self._bytes: dict[int, bytes] = {}

    def limit_to(self, max_model_len: int) -> None:
        """Text that no tokens could fit in the context is refused without the seconds that tokenising it would take."""
        self._most_characters = max(max_model_len * self._longest_token, 1 << 20)

    def check(self, text: str, field: str = "prompt") -> None:
        if len(text) > self._most_characters:
            raise ContextLengthError(
                f"{field} has {len(text)} characters, far more than the context holds", field
            )
        require_unicode(text, field)

    def decode(self, token_ids: list[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.check(text)
        # The batch call is the one that releases the GIL.
        return list(
            self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        )

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character. Empty for an id that has no token."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._decode(token_id)
        return self._bytes[token_id]

    def _decode(self, token_id: int) -> bytes:
        name: str | None = self.backend.id_to_token(token_id)
        if name is None:
            return b""
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in self._decoders:
            if token_id in self._added or not set(name) <= _BYTE_OF_CHARACTER.keys():
                return name.encode()
            return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        # SentencePiece decoders drop a space at the start of a text, so decode the token after another.
        text: str = self.backend.decoder.decode(["a", name]) if self._decoders else f"a {name}"
        return text[1:].encode()
