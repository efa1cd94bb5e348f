"""Holds GGUF files to llama.cpp: its token ids, and its logprobs on the weights decoded to float32.

It exits with 1 if any text gets other ids, or if the logprobs differ by a mean of more than 0.05.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from bench.support.prose import PROSE
from microengine import Engine, SamplingParams
from microengine.models.find import find_files
from microengine.text.tokenizer import Tokenizer

MOST_GAP = 0.05
NUM_MIXED_TEXTS = 2000
PROSE_CHARACTERS = 100_000
# What splitting rules disagree on.
PIECES = [
    *("the", "The", "camelCase", "I'LL", "it's", "_", "/", "?!", "<b>", "</s>"),
    *(" ", "  ", "     ", "\n", "\n\n\n", "\r\n", "\t", "\xa0", "\u3000"),
    *("1", "2026", "3.14", "1234567", "²"),
    *("é", "e\u0301", "Été", " Việt", "Привет", "日本語", "नमस्ते", "مرحبا", "🦙"),
]


def varied_texts(tokenizer: Tokenizer) -> list[str]:
    """Returns Python's manual, and random mixtures of awkward pieces and added tokens."""
    added = sorted(tokenizer.pretrained.get_added_vocab())
    rng = random.Random(0)
    texts = list(topics.values())
    for _ in range(NUM_MIXED_TEXTS):
        pieces = PIECES + rng.choices(added, k=3)
        texts.append("".join(rng.choices(pieces, k=rng.randint(1, 12))))
    return texts


def our_logprobs(path: Path, prompt: list[int]) -> list[float]:
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with Engine(str(path), device="cpu", max_model_len=len(prompt) + 1) as engine:
        (result,) = engine.generate([prompt], params, progress=False)
    assert result.prompt_logprobs
    return [entry.logprob for entry in result.prompt_logprobs if entry]


def mean_gap(one: list[float], other: list[float]) -> float:
    return statistics.mean(abs(a - b) for a, b in zip(one, other, strict=True))


def check(path: Path, peers: Path, num_tokens: int) -> bool:
    """Prints a row of the table, and returns whether the file passes."""
    tokenizer = Tokenizer(find_files(str(path)).load_tokenizer(None))
    texts = varied_texts(tokenizer)
    prompt = tokenizer.encode(PROSE[:PROSE_CHARACTERS])[:num_tokens]

    command: list[str | Path] = [peers / "bin/python", "-m", "bench.peers.gguf_oracle", path]
    job = json.dumps({"texts": texts, "prompt": prompt})
    theirs = json.loads(subprocess.check_output(command, input=job, text=True))

    pairs = zip(texts, theirs["ids"], strict=True)
    num_equal = sum(tokenizer.encode(text) == ids for text, ids in pairs)
    our_gap = mean_gap(our_logprobs(path, prompt), theirs["decoded"])
    their_gap = mean_gap(theirs["quantized"], theirs["decoded"])
    print(f"| {path.name} | {num_equal} of {len(texts)} | {our_gap:.4f} | {their_gap:.4f} |")
    return num_equal == len(texts) and our_gap <= MOST_GAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers"), help="the environment of requirements.txt"
    )
    parser.add_argument("--scored-tokens", type=int, default=1000, help="of prose")
    arguments = parser.parse_args()

    print("| File | Texts with llama.cpp's ids | Our logprob gap | llama.cpp's own gap |")
    print("| --- | --- | --- | --- |")
    passes = [check(path, arguments.peers, arguments.scored_tokens) for path in arguments.files]
    sys.exit(0 if all(passes) else 1)


if __name__ == "__main__":
    main()
