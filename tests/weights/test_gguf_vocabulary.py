"""Tokenizers from GGUF metadata, against the originals that the metadata was made from."""

import io
import json
import pydoc_data.topics
import random
from pathlib import Path

import huggingface_hub
import numpy
import pytest
import sentencepiece
import tokenizers
import transformers

from helpers import REAL_MODEL
from microengine.text.tokenizer import Tokenizer
from microengine.weights.gguf.metadata import Metadata
from microengine.weights.gguf.vocabulary import Vocabulary

PROSE = "".join(pydoc_data.topics.topics.values())[:60_000]
PIECES = [
    "the",
    "The",
    "I'LL",
    "it's",
    " ",
    "  ",
    "\n",
    "\r\n\n",
    "\t",
    "1",
    "2026",
    "3.14",
    "/",
    "?!",
    "é",
    "e\u0301",
    "日本語",
    "🦙",
    "नमस्ते",
    "<|im_end|>",
    "<think>",
]
RNG = random.Random(0)
TEXTS = [PROSE[:5000], *("".join(RNG.choices(PIECES, k=12)) for _ in range(300))]


def tokenizer_of(**keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = Metadata(Path("model.gguf"), values | {"general.architecture": "llama"})
    return Tokenizer(Vocabulary(file).tokenizer())


def byte_level_keys(original):
    definition = json.loads(original.to_str())
    tokens = [original.id_to_token(id) for id in range(original.get_vocab_size())]
    kinds = numpy.ones(len(tokens), int)
    for token in definition["added_tokens"]:
        kinds[token["id"]] = 3 if token["special"] else 4
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    return {"model": "gpt2", "tokens": tokens, "token_type": kinds, "merges": merges}


def published(model):
    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(model, "tokenizer.json"))


def with_rule_of(kind):
    """Returns a real vocabulary under the splitting rule that transformers has for a family."""
    model = json.loads(published(REAL_MODEL).to_str())["model"]
    original = kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    original.add_tokens(["<think>"])
    return original.backend_tokenizer


@pytest.mark.parametrize(
    ("rule", "make"),
    [
        ("smollm", lambda: published(REAL_MODEL)),
        ("gpt-2", lambda: with_rule_of(transformers.GPT2Tokenizer)),
        ("qwen2", lambda: with_rule_of(transformers.Qwen2Tokenizer)),
        ("qwen35", lambda: with_rule_of(transformers.Qwen3_5Tokenizer)),
    ],
)
def test_byte_level_tokenizers_give_the_originals_ids(rule, make):
    original = make()
    ours = tokenizer_of(**byte_level_keys(original), pre=rule)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == original.encode(text).ids, text
        assert ours.decode(ids) == original.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_tokenizers_give_the_originals_ids(space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=1500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    kinds = [6 if original.is_byte(id) else 1 for id in ids]
    ours = tokenizer_of(
        model="llama",
        tokens=[original.id_to_piece(id) for id in ids],
        scores=numpy.array([original.get_score(id) for id in ids]),
        token_type=numpy.array([2, 3, 3, *kinds[3:]]),
        bos_token_id=1,
        add_space_prefix=space_prefix,
    )
    # As in transformers, a text that starts with a space does not get a second one.
    for text in (text.lstrip(" ") if space_prefix else text for text in TEXTS):
        assert ours.encode(text) == [1, *original.encode(text)], text
        assert ours.decode(original.encode(text)) == text


def test_ids_that_only_pad_the_embedding_are_not_tokens():
    keys = {"model": "gpt2", "pre": "qwen2", "token_type": numpy.array([1, 5, 3, 5])}
    ours = tokenizer_of(**keys, tokens=["a", "[PAD1]", "<|im_end|>", "[PAD3]"], merges=[])
    assert ours.encode("a<|im_end|>") == [0, 2]
    assert (ours.num_tokens, ours.missing_ids) == (3, [1])
