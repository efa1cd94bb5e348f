"""Builds a model's tokenizer from a GGUF file's vocabulary, and finds its stop tokens."""

import enum
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from ...errors import ModelLoadError, one_line
from .metadata import Metadata
from .splitting import split_rule

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # as SentencePiece writes it
_LONGEST_PIECE = 64  # SentencePiece's own limit is 16 characters by default
_NAMED_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "pad_token": "padding",
    "unk_token": "unknown",
}
# A file has no generation config, and often names only one of a model's stop tokens.
_STOP_TOKENS = {
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
}


class _Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # a special token
    USER_DEFINED = 4  # an added one that is plain text, such as <think>
    UNUSED = 5  # an id that only pads the embedding


class Vocabulary:
    def __init__(self, file: Metadata) -> None:
        self._file = file
        self._tokens = file.texts(_PREFIX + "tokens")
        self._kinds = self._for_each_token("token_type", default=_Kind.NORMAL)

    def stop_token_ids(self) -> list[int]:
        declared = [self._id(name) for name in ("eos", "eot", "eom")]
        by_name = [id for id, token in self._of_kind(_Kind.CONTROL) if token in _STOP_TOKENS]
        return [id for id in declared if id is not None] + by_name

    def tokenizer(self) -> Any:
        """Returns transformers' wrapper, which renders the chat template."""
        ids = {name: self._id(key) for name, key in _NAMED_TOKENS.items()}
        named = {name: self._tokens[id] for name, id in ids.items() if id is not None}
        try:
            backend = self._backend()
            return PreTrainedTokenizerFast(
                tokenizer_object=backend, chat_template=self._chat_templates(), **named
            )
        except ModelLoadError:
            raise
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise self._file.fault("the vocabulary", f"is invalid: {one_line(error)}") from error

    def _backend(self) -> tokenizers.Tokenizer:
        model = self._file.text(_PREFIX + "model")
        ids = {
            token: id for id, token in enumerate(self._tokens) if self._kinds[id] != _Kind.UNUSED
        }
        if model == "gpt2":
            rule = split_rule(self._file)
            backend = tokenizers.Tokenizer(
                BPE(ids, self._merges(ids), ignore_merges=rule.takes_whole_words)
            )
            backend.pre_tokenizer = rule.pre_tokenizer()
            backend.decoder = decoders.ByteLevel()
            if self._file.flag(_PREFIX + "normalizer.nfc", rule.normalizes):
                backend.normalizer = normalizers.NFC()
            adds_bos = rule.adds_bos
        elif model in ("llama", "gemma4"):
            backend = self._sentencepiece(ids)
            adds_bos = True
        else:
            problem = f"is {model[:80]!r} (supported: gpt2, llama, gemma4)"
            raise self._file.fault(_PREFIX + "model", problem)

        special = self._of_kind(_Kind.CONTROL) + self._of_kind(_Kind.UNKNOWN)
        plain = self._of_kind(_Kind.USER_DEFINED)
        backend.add_special_tokens([AddedToken(token, special=True) for _, token in special])
        backend.add_tokens([AddedToken(token, normalized=False) for _, token in plain])
        backend.post_processor = self._frame(adds_bos)
        return backend

    def _sentencepiece(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        unknown = next((token for _, token in self._of_kind(_Kind.UNKNOWN)), None)
        model = BPE(ids, self._merges(ids), unk_token=unknown, fuse_unk=True, byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        prepend = "never"
        if self._file.flag(_PREFIX + "add_space_prefix", True):
            prepend = self._file.text(_PREFIX + "metaspace.prepend_scheme", "always")
            decoding.append(decoders.Strip(" ", left=1))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend, split=False)
        backend.decoder = decoders.Sequence(decoding)
        return backend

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
        return [
            (token[:cut], token[cut:])
            for _, token in sorted(self._of_kind(_Kind.NORMAL), key=lambda each: -scores[each[0]])
            for cut in range(min(len(token) - 1, _LONGEST_PIECE), 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _frame(self, adds_bos: bool) -> processors.TemplateProcessing:
        """Returns what puts a text between the tokens that start and end one."""
        used = {}
        for name, default in {"bos": adds_bos, "eos": False}.items():
            id = self._id(name)
            if self._file.flag(f"{_PREFIX}add_{name}_token", default) and id is not None:
                used[name] = {"id": name, "ids": [id], "tokens": [self._tokens[id]]}
        parts = [part for part in ("bos", "$A", "eos") if part in used or part == "$A"]
        return processors.TemplateProcessing(single=parts, special_tokens=list(used.values()))

    def _chat_templates(self) -> dict[str, str] | str | None:
        key = "tokenizer.chat_template"
        default = self._file.text(key, "") or None
        if default and f"{key}.tool_use" in self._file:
            return {"default": default, "tool_use": self._file.text(f"{key}.tool_use")}
        return default

    def _id(self, name: str) -> int | None:
        key = f"{_PREFIX}{name}_token_id"
        if key not in self._file:
            return None
        return self._file.integer(key, most=len(self._tokens) - 1, least=0)

    def _of_kind(self, kind: _Kind) -> list[tuple[int, str]]:
        return [(id, self._tokens[id]) for id, own in enumerate(self._kinds) if own == kind]

    def _for_each_token(self, key: str, default: int) -> list[Any]:
        if _PREFIX + key not in self._file:
            return [default] * len(self._tokens)
        values = self._file.numbers(_PREFIX + key)
        if len(values) != len(self._tokens):
            raise self._file.fault(_PREFIX + key, f"must have {len(self._tokens)} entries")
        return list(values.tolist())
