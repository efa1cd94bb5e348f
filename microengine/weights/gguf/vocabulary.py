"""Builds a model's tokenizer from a GGUF file's vocabulary, and finds its stop tokens."""

import functools
from collections.abc import Callable
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from ...errors import ModelLoadError, one_line
from .chat_template import with_special_tokens
from .metadata import Metadata
from .splitting import SplitRule, split_rule
from .token_types import END_ID_NAMES, TokenType, end_marker_ids

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # as SentencePiece writes it
_LONGEST_PIECE = 64  # SentencePiece's own limit is 16 characters by default
_NAMED_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "pad_token": "padding",
    "unk_token": "unknown",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise
_PHI3_NAMES = ("phi-3", "phi3")
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


class GgufVocabulary:
    def __init__(self, file: Metadata) -> None:
        self._file = file
        self._model = file.text(_PREFIX + "model")
        self._tokens = file.texts(_PREFIX + "tokens")
        self._types = self._for_each_token("token_type", default=TokenType.NORMAL)
        self._end_markers = end_marker_ids(self._tokens, self._types)
        for id in self._end_markers:
            self._types[id] = TokenType.CONTROL

    def stop_token_ids(self) -> list[int]:
        declared = [self._id(name) for name in END_ID_NAMES]
        return [id for id in declared if id is not None] + self._end_markers

    def suppressed_ids(self) -> list[int]:
        """Returns the tokens that are never sampled. llama.cpp drops ids that are out of range."""
        key = _PREFIX + "suppress_tokens"
        if key not in self._file:
            return []
        ids = self._file.numbers(key)
        if ids.dtype.kind not in "iu":
            raise self._file.fault(key, "must hold whole numbers")
        return [id for id in ids.tolist() if 0 <= id < len(self._tokens)]

    def tokenizer(self) -> Any:
        """Returns transformers' wrapper, which renders the chat template."""
        try:
            return self._tokenizer()
        except ModelLoadError:
            raise
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise self._file.fault("the vocabulary", f"is invalid: {one_line(error)}") from error

    def _tokenizer(self) -> Any:
        ids = {token: id for id, token in enumerate(self._tokens)}
        for _, token in self._of_type(TokenType.UNUSED):
            ids.pop(token, None)
        if self._model == "gpt2":
            rule = split_rule(self._file)
            backend = self._byte_level(ids, rule)
            adds_bos = self._adds("bos", rule.adds_bos)
        elif self._model == "llama":
            backend = self._sentencepiece(ids, self._file.flag(_PREFIX + "add_space_prefix", True))
            adds_bos = self._adds("bos", True)
        elif self._model == "gemma4":
            backend = self._sentencepiece(ids, adds_space=False)
            adds_bos = self._id("bos") is not None  # early files wrongly say not to add it
        else:
            problem = f"is {self._model[:80]!r} (supported: gpt2, llama, gemma4)"
            raise self._file.fault(_PREFIX + "model", problem)
        adds_eos = self._adds("eos", False)

        backend.add_tokens(self._added_tokens())
        backend.post_processor = self._post_processor(adds_bos, adds_eos)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **self._named_tokens())
        # The tokenizer keeps this, since a template that the user gives needs it too.
        adapt = functools.partial(with_special_tokens, adds_bos=adds_bos, adds_eos=adds_eos)
        tokenizer.adapt_chat_template = adapt
        tokenizer.chat_template = self._chat_templates(adapt)
        return tokenizer

    def _byte_level(self, ids: dict[str, int], rule: SplitRule) -> tokenizers.Tokenizer:
        model = BPE(ids, self._merges(ids), ignore_merges=rule.takes_whole_words)
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = rule.pre_tokenizer()
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, ids: dict[str, int], adds_space: bool) -> tokenizers.Tokenizer:
        """With `adds_space`, the text and each part after an added token get one more space."""
        unknown = next((token for _, token in self._of_type(TokenType.UNKNOWN)), None)
        model = BPE(ids, self._merges(ids), unk_token=unknown, fuse_unk=True, byte_fallback=True)
        normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if adds_space:
            normalizing.append(normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        backend = tokenizers.Tokenizer(model)
        backend.normalizer = normalizers.Sequence(normalizing)
        backend.decoder = decoders.Sequence(decoding)
        return backend

    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's markers take the whitespace after them. A file shows that only by its name.
        name = self._file.text("general.name", "").lower()
        is_phi3 = any(each in name for each in _PHI3_NAMES)
        return [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER,
            )
            for kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
            for _, token in self._of_type(kind)
        ]

    def _named_tokens(self) -> dict[str, str]:
        """Returns the template's variables. transformers makes each of them a special token."""
        named = {}
        for variable, name in _NAMED_TOKENS.items():
            id = self._id(name)
            if id is None:
                continue
            # Some files pad with an ordinary token such as "!", which must stay one.
            if name in ("bos", "eos") or self._types[id] != TokenType.NORMAL:
                named[variable] = self._tokens[id]
        return named

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Returns the pairs that join, those that join soonest first."""
        if _PREFIX + "merges" in self._file:
            halves = (merge.partition(" ") for merge in self._file.texts(_PREFIX + "merges"))
            merges = [(left, right) for left, _, right in halves]
            for left, right in merges:
                if left + right not in ids:
                    problem = f"joins {left[:40]!r} and {right[:40]!r} into no token"
                    raise self._file.fault(_PREFIX + "merges", problem)
            return merges

        # SentencePiece joins any two neighbours that make a token, the best scored first.
        scores = self._for_each_token("scores", default=0)
        pieces = sorted(self._of_type(TokenType.NORMAL), key=lambda each: -scores[each[0]])
        return [
            (token[:cut], token[cut:])
            for _, token in pieces
            for cut in range(min(len(token) - 1, _LONGEST_PIECE), 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _adds(self, name: str, default: bool) -> bool:
        """Returns whether every text gets the BOS, or the EOS."""
        key = f"{_PREFIX}add_{name}_token"
        return self._file.flag(key, default) and self._id(name) is not None

    def _post_processor(self, adds_bos: bool, adds_eos: bool) -> processors.TemplateProcessing:
        before = ["bos"] if adds_bos else []
        after = ["eos"] if adds_eos else []
        special_tokens = [
            {"id": name, "ids": [id], "tokens": [self._tokens[id]]}
            for name in before + after
            if (id := self._id(name)) is not None
        ]
        parts = [*before, "$A", *after]
        return processors.TemplateProcessing(single=parts, special_tokens=special_tokens)

    def _chat_templates(self, adapt: Callable[[str], str]) -> dict[str, str] | str | None:
        tool_use = self._file.text("tokenizer.chat_template.tool_use", "")
        default = self._file.text("tokenizer.chat_template", "") or tool_use
        if tool_use:
            return {"default": adapt(default), "tool_use": adapt(tool_use)}
        return adapt(default) if default else None

    def _id(self, name: str) -> int | None:
        key = f"{_PREFIX}{name}_token_id"
        default = _SENTENCEPIECE_IDS.get(name) if self._model == "llama" else None
        if key not in self._file and default is None:
            return None
        return self._file.integer(key, len(self._tokens) - 1, default, least=0)

    def _of_type(self, kind: TokenType) -> list[tuple[int, str]]:
        return [(id, self._tokens[id]) for id, own in enumerate(self._types) if own == kind]

    def _for_each_token(self, key: str, default: int) -> list[Any]:
        if _PREFIX + key not in self._file:
            return [default] * len(self._tokens)
        values = self._file.numbers(_PREFIX + key)
        if len(values) != len(self._tokens):
            raise self._file.fault(_PREFIX + key, f"must have {len(self._tokens)} entries")
        return list(values.tolist())
