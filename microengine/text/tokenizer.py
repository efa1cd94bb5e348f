"""Turns text into token ids, and ids into bytes."""

import json
import math
import re
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..errors import ContextLengthError, InvalidInputError, ModelLoadError, one_line

_CHARACTER_OF_BYTE = bytes_to_unicode()
_BYTE_OF_CHARACTER = {character: byte for byte, character in _CHARACTER_OF_BYTE.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ALWAYS_TOKENIZED = 1 << 20  # characters, which take too little time to be worth refusing


def load_pretrained(folder: Path, config: Any = None) -> Any:
    """Returns transformers' tokenizer for the files in a folder."""
    try:
        pretrained = transformers.AutoTokenizer.from_pretrained(
            folder,
            config=config,
            trust_remote_code=False,
            local_files_only=True,
            mistral_format=False,  # with mistral-common installed, tekken.json would be preferred
        )
        if not hasattr(pretrained, "backend_tokenizer"):
            raise TypeError("the tokenizers library cannot run it")
        follow_tokenizer_file(pretrained, folder)
    except Exception as error:  # the Rust tokenizer raises plain Exception
        message = f"cannot load the tokenizer in {folder}: {one_line(error)}"
        raise ModelLoadError(message, "model") from error
    return pretrained


def follow_tokenizer_file(pretrained: Any, folder: Path) -> None:
    """Restores the rules of tokenizer.json, which transformers' classes replace with their own."""
    path = folder / "tokenizer.json"
    if path.is_file():
        saved = tokenizers.Tokenizer.from_file(str(path))
        for stage in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(pretrained.backend_tokenizer, stage, getattr(saved, stage))


class Tokenizer:
    """A model's tokenizer.

    Threads may share it: unlike transformers' wrapper, it never reconfigures its backend.
    """

    def __init__(self, pretrained: Any, context: float = math.inf) -> None:
        """Text that could never fit in `context` tokens is refused before it is tokenised."""
        self.pretrained = pretrained
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()

        self.added_tokens: dict[int, Any] = self.backend.get_added_tokens_decoder()
        self.special_tokens = {id: each for id, each in self.added_tokens.items() if each.special}
        self.eos_token_id: int | None = self.pretrained.eos_token_id
        vocabulary = self.backend.get_vocab()
        ids = set(vocabulary.values())
        self.num_tokens: int = 1 + max(ids)
        self.missing_ids = [token for token in range(self.num_tokens) if token not in ids]

        longest_token = max(map(len, vocabulary))
        self._most_characters = max(context * longest_token, _ALWAYS_TOKENIZED)
        self._decoder_types: set[str] = set()
        if self.backend.decoder:
            self._decoder_types = _decoder_types(json.loads(self.backend.decoder.__getstate__()))
        self._bytes_of: dict[int, bytes] = {}

        # SentencePiece puts a space before a text's first word, and takes it away in decoding.
        decoder = self.backend.decoder
        self.drops_leading_space: bool = decoder is None or decoder.decode(["▁a"]) == "a"

    def check(self, text: str, field: str = "prompt") -> None:
        """Refuses text that is far too long, or is not Unicode."""
        if len(text) > self._most_characters:
            message = f"{field} has {len(text)} characters, far more than the context holds"
            raise ContextLengthError(message, field)
        require_unicode(text, field)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.check(text)
        # The batch calls are those that release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Puts ids between the tokens that the tokenizer adds to any text, such as a BOS."""
        (framed,) = self.backend.encode_batch_fast(["a"], add_special_tokens=True)
        own = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
        return [*framed.ids[: own[0]], *token_ids, *framed.ids[own[-1] + 1 :]]

    def decode(self, token_ids: list[int]) -> str:
        (text,) = self.backend.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what the token adds to a text, which may be part of a character.

        An id that has no token adds nothing.
        """
        data = self._bytes_of.get(token_id)
        if data is None:
            data = self._bytes_of[token_id] = self._decode_alone(token_id)
        return data

    def vocabulary_name(self, text: str) -> str:
        """Returns the name that an ordinary token would have if it stood for this text."""
        if "ByteLevel" not in self._decoder_types:
            return text
        return "".join(_CHARACTER_OF_BYTE[byte] for byte in text.encode())

    def _decode_alone(self, token_id: int) -> bytes:
        name: str | None = self.backend.id_to_token(token_id)
        if name is None:
            return b""
        byte = _BYTE_TOKEN.fullmatch(name)
        if byte and "ByteFallback" in self._decoder_types:
            return bytes.fromhex(byte[1])
        if "ByteLevel" in self._decoder_types:
            if token_id in self.added_tokens or not set(name) <= _BYTE_OF_CHARACTER.keys():
                return name.encode()
            return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        if not self._decoder_types:
            return f" {name}".encode()
        # SentencePiece decoders drop a space at the start of a text, so another token goes first.
        text: str = self.backend.decoder.decode(["a", name])
        return text[1:].encode()


def require_unicode(text: str, field: str) -> None:
    """Refuses text with a lone surrogate, which JSON can carry and a tokenizer cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"{field} is not valid Unicode: a lone surrogate at index {error.start}"
        raise InvalidInputError(message, field) from None


def _decoder_types(decoder: dict[str, Any]) -> set[str]:
    """Returns the types of a tokenizer.json's decoder and of those nested in it."""
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))
