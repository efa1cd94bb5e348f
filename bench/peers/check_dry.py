"""Holds the DRY penalty to llama.cpp's, on random texts in a GGUF file's vocabulary.

Run it where both `microengine` and `llama_cpp` can be imported. It exits with 1 on a difference.
"""

import argparse
import ctypes
import random
import sys
from typing import Any

import llama_cpp as api
import numpy

from microengine import Engine, SamplingParams

WORDS = [" a", " b", " c", "\n", "):", " end", " of", " turn", "end of", "*"]
BREAKERS = [("\n", ":", '"', "*"), (), ("end of turn", "\n"), ("b c",)]


def their_penalties(vocab: Any, params: SamplingParams, tokens: list[int]) -> numpy.ndarray:
    texts = [text.encode() for text in params.dry_sequence_breakers]
    last_n = len(tokens) if params.dry_penalty_last_n < 0 else params.dry_penalty_last_n
    settings = (params.dry_multiplier, params.dry_base, params.dry_allowed_length, last_n)
    breakers = (ctypes.c_char_p * len(texts))(*texts)
    sampler = api.llama_sampler_init_dry(vocab, *settings, breakers, len(texts))
    for token in tokens:
        api.llama_sampler_accept(sampler, token)
    rows = numpy.zeros(api.llama_vocab_n_tokens(vocab), "i4,f4,f4")  # id, logit, probability
    rows["f0"] = numpy.arange(len(rows))
    data = rows.ctypes.data_as(api.llama_token_data_p)
    api.llama_sampler_apply(sampler, ctypes.byref(api.llama_token_data_array(data, len(rows), -1)))
    api.llama_sampler_free(sampler)
    return -rows["f1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--texts", type=int, default=200)
    arguments = parser.parse_args()

    options = api.llama_model_default_params()
    options.vocab_only = True
    model = api.llama_model_load_from_file(arguments.file.encode(), options)
    inputs = Engine(arguments.file, max_model_len=64).internals.inputs
    rng = random.Random(0)
    num_penalised = num_wrong = 0
    for _ in range(arguments.texts):
        phrases = ["".join(rng.choices(WORDS, k=rng.randint(1, 7))) for _ in range(3)]
        tokens = inputs.tokenizer.encode("".join(rng.choices(phrases, k=12)))
        params = SamplingParams(
            dry_multiplier=0.8,
            dry_allowed_length=rng.randint(1, 3),
            dry_penalty_last_n=rng.choice([-1, 9, 30]),
            dry_sequence_breakers=rng.choice(BREAKERS),
        )
        theirs = their_penalties(api.llama_model_get_vocab(model), params, tokens)
        cut = rng.randint(1, len(tokens))
        rules = inputs.vocabulary.rule_maker.rules(params, tokens[:cut], None).after(tokens[cut:])
        ids, bits = rules.subtractions().T
        ours = numpy.zeros_like(theirs)
        ours[ids] = bits.view(numpy.float32)
        num_penalised += bool(theirs.any())
        num_wrong += not numpy.allclose(ours, theirs, rtol=1e-5)
    print(f"{num_wrong} of {arguments.texts} texts differ, and {num_penalised} have penalties")
    sys.exit(num_wrong > 0)


if __name__ == "__main__":
    main()
