"""How byte-level tokenizers cut a text into words. A GGUF file gives only the name of its rule."""

import logging
from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

from .metadata import Metadata

_log = logging.getLogger(__name__)

_KEY = "tokenizer.ggml.pre"

# The rules are those of each model's own tokenizer.json.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CASED_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]


def _any_of(*patterns: str) -> tuple[str]:
    return ("|".join([*patterns, _SPACES]),)


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has made
    normalizes: bool = False  # to NFC
    takes_whole_words: bool = False  # whether a word that is a token needs no merges
    adds_bos: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_LLAMA3 = SplitRule(
    _any_of(_SUFFIX, _LEAD + r"\p{L}+", _DIGITS, _SIGNS + r"[\r\n]*"),
    takes_whole_words=True,
    adds_bos=True,
)
_QWEN2 = SplitRule(
    _any_of(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*"), normalizes=True
)
_QWEN3_5 = SplitRule(
    _any_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    normalizes=True,
)
_TEKKEN = SplitRule(
    _any_of(*_CASED_WORDS, _DIGIT, _SIGNS + r"[\r\n/]*"), takes_whole_words=True, adds_bos=True
)
_O200K = SplitRule(
    _any_of(*(f"{word}{_SUFFIX}?" for word in _CASED_WORDS), _DIGITS, _SIGNS + r"[\r\n/]*"),
    takes_whole_words=True,
)

_RULES = {
    "gpt-2": SplitRule((_GPT2,)),
    "smollm": SplitRule((_DIGIT, _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "dbrx": SplitRule(_LLAMA3.patterns),
    "smaug-bpe": SplitRule(_LLAMA3.patterns),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _QWEN3_5,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "gpt-4o": _O200K,
}


def split_rule(file: Metadata) -> SplitRule:
    name = file.text(_KEY, "default")
    if name == "default":  # as in files from before the key
        name = "qwen2" if file.architecture.startswith("qwen") else "gpt-2"
        _log.warning("%s does not say how its text is split, so %s's rule is used", file.path, name)
    if name not in _RULES:
        raise file.fault(_KEY, f"is {name[:80]!r} (supported: {', '.join(_RULES)})")
    return _RULES[name]
