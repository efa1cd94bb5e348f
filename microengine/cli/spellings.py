"""Rewrites a command line of vLLM's or llama.cpp's as one of ours."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..errors import InvalidInputError


class _SameAs(NamedTuple):
    flag: str


class _NotNeeded(NamedTuple):
    """It has no bearing on the replies here."""

    reason: str
    takes_value: bool = True


class _Refused(NamedTuple):
    advice: str


_IN_TEMPLATE = "tool calls and reasoning are read as the model's chat template writes them"
_AUTOMATIC = "the engine chooses that by itself"
_DEVICE = "a GPU takes the whole model if there is one; --device cpu keeps it off"

_FLAGS: dict[str, _SameAs | _NotNeeded | _Refused] = {
    "-m -hf -hfr --hf-repo": _SameAs("--model"),
    "-c -ctx --ctx-size": _SameAs("--max-model-len"),
    "-tp": _SameAs("--tensor-parallel-size"),
    "-q": _SameAs("--quantization"),
    "-t --threads": _SameAs("--num-threads"),
    "-np --parallel": _SameAs("--max-num-seqs"),
    "-ub --ubatch-size": _SameAs("--max-num-batched-tokens"),
    "-a --alias": _SameAs("--served-model-name"),
    "-md --model-draft": _SameAs("--draft-model"),
    "--chat-template-file": _SameAs("--chat-template"),
    "--chat-template-kwargs": _SameAs("--default-chat-template-kwargs"),
    "--uvicorn-log-level": _SameAs("--log-level"),
    "-p": _SameAs("--prompt"),
    "-sys --system-prompt": _SameAs("--system"),
    "-n --n-predict --predict": _SameAs("--max-tokens"),
    "-s": _SameAs("--seed"),
    "--temp": _SameAs("--temperature"),
    "--repeat-penalty": _SameAs("--repetition-penalty"),
    "--enable-auto-tool-choice --jinja": _NotNeeded(_IN_TEMPLATE, takes_value=False),
    "--tool-call-parser --reasoning-parser --reasoning-format": _NotNeeded(_IN_TEMPLATE),
    "-ngl --gpu-layers --n-gpu-layers": _NotNeeded(_DEVICE),
    "-fa --flash-attn -b --batch-size --attention-backend --swap-space": _NotNeeded(_AUTOMATIC),
    "-cb --cont-batching --enable-chunked-prefill --async-scheduling --metrics --no-webui "
    "--disable-log-requests --no-mmap": _NotNeeded("that is always so", takes_value=False),
    "--trust-remote-code": _NotNeeded("no code of a model's is ever run", takes_value=False),
    "--generation-config": _Refused("a call's own options override the model's defaults"),
    "--lora": _Refused("give PEFT's folder as --lora-modules NAME=PATH"),
    "--enable-lora": _NotNeeded("--lora-modules is enough", takes_value=False),
    "--max-loras --max-lora-rank": _NotNeeded("adapters have no such limit"),
    "--embedding --embeddings --pooling --reranking": _Refused("leave it out: this only generates"),
    "--grammar-file --grammar": _Refused("send the grammar with each call, as guided_grammar"),
    "--speculative-config": _Refused("give --speculation, or --draft-model"),
    "--kv-cache-dtype -ctk -ctv --cache-type-k --cache-type-v": _Refused("--dtype sets that too"),
    "-dp --data-parallel-size": _Refused("start one server for each, behind a router"),
    "-pp --pipeline-parallel-size": _Refused("give --tensor-parallel-size"),
}
_RULES = {flag: rule for flags, rule in _FLAGS.items() for flag in flags.split()}

# By flag. None stands for the default.
_VALUES: dict[str, dict[str, str | None]] = {
    "--dtype": {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16"},
    "--max-model-len": {"0": None, "-1": None, "auto": None},
    "--quantization": {},
    "--num-threads": {"-1": None},
}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def respell(words: Sequence[str], known: Collection[str], notes: list[str]) -> Iterator[str]:
    """`known` are the command's own flags. Adds to `notes` a line for each that is dropped."""
    left = list(reversed(words))
    while left:
        word = left.pop()
        match = _FLAG.fullmatch(word)
        if match is None:
            yield word
            continue
        given, value = match[1].replace("_", "-"), match[2]
        rule = _SameAs(given) if given in known else _RULES.get(given, _SameAs(given))
        if isinstance(rule, _Refused):
            raise InvalidInputError(f"{given} is not supported: {rule.advice}")

        wants_value = rule.takes_value if isinstance(rule, _NotNeeded) else rule.flag in _VALUES
        if wants_value and value is None and left and not _FLAG.fullmatch(left[-1]):
            value = left.pop()
        if rule == _SameAs("--quantization") and value not in (None, "int8", "int4"):
            advice = "give int8 or int4, or leave it out: a model's own is read from its files"
            raise InvalidInputError(f"{given} {value} is not supported: {advice}")
        if isinstance(rule, _NotNeeded):
            notes.append(f"{given} is not needed: {rule.reason}")
        elif value is None:
            yield rule.flag
        elif (ours := _VALUES.get(rule.flag, {}).get(value, value)) is not None:
            yield f"{rule.flag}={ours}"


def parse_count(text: str) -> int:
    """Reads a whole number. As in vLLM, `8k` is 8,000 and `8K` is 8,192."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKmMgG])", text)
    if match is None:
        return int(text)
    base = 1024 if match[2].isupper() else 1000
    unit: int = base ** (1 + "kmg".index(match[2].lower()))
    return round(float(match[1]) * unit)


parse_count.__name__ = "int"  # argparse names the type in its errors
