"""How byte-level tokenizers cut a text into words. A GGUF file gives only the name of its rule."""

import logging
from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

from .metadata import Metadata

_log = logging.getLogger(__name__)

_KEY = "tokenizer.ggml.pre"

# The rules are llama.cpp's. Unlike a tokenizer.json, it knows the case of ASCII letters alone.
_SUFFIX = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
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
_QWEN2 = SplitRule(_any_of(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*"))
_QWEN3_5 = SplitRule(
    _any_of(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
)
_TEKKEN = SplitRule(
    _any_of(*_CASED_WORDS, _DIGIT, _SIGNS + r"[\r\n/]*"), takes_whole_words=True, adds_bos=True
)
_O200K = SplitRule(
    _any_of(*(f"{word}{_SUFFIX}?" for word in _CASED_WORDS), _DIGITS, _SIGNS + r"[\r\n/]*")
)

_RULES = {
    "gpt-2": SplitRule((_GPT2,)),
    "olmo": SplitRule((_GPT2,)),
    "granite-docling": SplitRule((_GPT2,)),
    "smollm": SplitRule((_DIGIT, _GPT2)),
    "refact": SplitRule((_DIGIT, _GPT2)),
    "starcoder": SplitRule((_DIGIT, _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "lfm2": _LLAMA3,
    "dbrx": SplitRule(_LLAMA3.patterns),
    "smaug-bpe": SplitRule(_LLAMA3.patterns),
    "chatglm-bpe": SplitRule(_LLAMA3.patterns),
    "glm4": SplitRule(_LLAMA3.patterns, takes_whole_words=True),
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
        name = _implied_rule(file)
        _log.warning("%s does not say how its text is split, so %s's rule is used", file.path, name)
    if name not in _RULES:
        raise file.fault(_KEY, f"is {name[:80]!r} (supported: {', '.join(_RULES)})")
    return _RULES[name]


def _implied_rule(file: Metadata) -> str:
    """A wrong rule would quietly give the model tokens that it was not trained on."""
    if file.architecture.startswith("qwen"):
        return "qwen2"
    if "<|begin_of_text|>" in file.texts("tokenizer.ggml.tokens"):
        return "llama-bpe"
    raise file.fault(_KEY, "does not say how text is split: convert the model again")
