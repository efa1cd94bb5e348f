"""Gives check_gguf.py llama.cpp's answers for a GGUF file. It runs in the peers' environment.

It reads `texts` and a `prompt` of ids as JSON from standard input, and prints JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import llama_cpp
import numpy

from bench.peers.make_gguf import quantize


def token_ids(path: Path, texts: list[str]) -> list[list[int]]:
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]


def logprobs(path: Path, prompt: list[int]) -> list[float]:
    """Scores each token but the first, with a float32 KV cache."""
    model = llama_cpp.Llama(
        str(path),
        n_ctx=len(prompt),
        logits_all=True,
        type_k=llama_cpp.GGML_TYPE_F32,
        type_v=llama_cpp.GGML_TYPE_F32,
        verbose=False,
    )
    model.eval(prompt)
    scores = []
    for logits, token in zip(model.scores, prompt[1:], strict=False):
        wide = logits.astype(float)
        scores.append(float(wide[token] - numpy.log(numpy.exp(wide).sum())))
    model.close()
    return scores


def main() -> None:
    path = Path(sys.argv[1])
    job = json.load(sys.stdin)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        decoded = Path(scratch, "decoded.gguf")
        quantize(path, decoded, "F32")
        answers = {
            "ids": token_ids(path, job["texts"]),
            "quantized": logprobs(path, job["prompt"]),
            "decoded": logprobs(decoded, job["prompt"]),
        }
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
