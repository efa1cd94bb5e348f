"""Tokenizers from GGUF metadata, against the originals that the metadata was made from."""

import io
import json
import pydoc_data.topics
import random
from pathlib import Path

import huggingface_hub
import jinja2
import numpy
import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from chatting import TEMPLATES, say
from helpers import REAL_MODEL
from microengine.text.tokenizer import Tokenizer
from microengine.weights.gguf.chat_template import with_special_tokens
from microengine.weights.gguf.metadata import Metadata
from microengine.weights.gguf.vocabulary import GgufVocabulary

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


def vocabulary_of(name="", **keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    general = {"general.architecture": "llama", "general.name": name}
    return GgufVocabulary(Metadata(Path("model.gguf"), values | general))


def tokenizer_of(**keys):
    return Tokenizer(vocabulary_of(**keys).tokenizer())


def small_keys(types, model="gpt2", **keys):
    """`types` has the type of each token."""
    tokens = {"tokens": list(types), "token_type": numpy.array(list(types.values()))}
    return {"model": model, "merges": [], **tokens, **keys}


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
    original.add_tokens(["<|im_end|>"], special_tokens=True)
    original.backend_tokenizer.normalizer = None  # llama.cpp does not apply Qwen's NFC
    return original.backend_tokenizer


@pytest.mark.grid
@pytest.mark.parametrize(
    ("rule", "make"),
    [
        ("smollm", lambda: published(REAL_MODEL)),
        ("dbrx", lambda: published("ibm-granite/granite-4.0-350m")),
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
    assert any(text.startswith(" ") for text in TEXTS)
    for text in TEXTS:
        assert ours.encode(text) == [1, *original.encode(text)], text
        assert ours.decode(original.encode(text)) == text
    # As in llama.cpp, the text after a special token is encoded like a new text.
    assert ours.encode("a</s> b") == [1, *original.encode("a"), 2, *original.encode(" b")]


def test_ids_that_only_pad_the_embedding_are_not_tokens():
    keys = {"model": "gpt2", "pre": "qwen2", "token_type": numpy.array([1, 5, 3, 5])}
    ours = tokenizer_of(**keys, tokens=["a", "[PAD1]", "<|im_end|>", "[PAD3]"], merges=[])
    assert ours.encode("a<|im_end|>") == [0, 2]
    assert (ours.num_tokens, ours.missing_ids) == (3, [1])


@pytest.mark.parametrize(
    ("types", "ends"),
    [
        ({"<turn|>": 3, "<|tool_response>": 4, "</s>": 1}, ["<turn|>", "<|tool_response>"]),
        ({"<|im_end|>": 1, "</s>": 1, "<|file_sep|>": 4}, ["<|im_end|>", "<|file_sep|>"]),
        ({"</s>": 4, "<|end|>": 3, "<|user|>": 3}, ["</s>", "<|end|>"]),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, ["<|return|>", "<|call|>"]),
    ],
    ids=["gemma4", "qwen", "phi3", "gpt-oss"],
)
def test_end_markers_are_known_by_their_text(types, ends):
    keys = small_keys(types, pre="qwen2")
    ids = vocabulary_of(**keys).stop_token_ids()
    assert [keys["tokens"][id] for id in ids] == ends
    ours = tokenizer_of(**keys)
    assert ours.encode("".join(ends)) == ids
    assert set(ids) <= set(ours.special_tokens)
    assert ("</s>" in ours.pretrained.get_added_vocab()) == ("</s>" in ends)


def test_llama_3_is_known_without_the_name_of_its_rule():
    types = {"<|begin_of_text|>": 3, "1": 1, "111": 1}
    assert tokenizer_of(**small_keys(types, bos_token_id=0)).encode("1111") == [0, 2, 1]


def test_gemma_4_gets_a_bos_though_the_file_says_not_to():
    keys = small_keys({"<bos>": 3, "a": 1, "▁": 1}, "gemma4", bos_token_id=0, add_bos_token=False)
    assert tokenizer_of(**keys).encode("a a") == [0, 1, 2, 1]


def test_phi_3s_markers_take_the_whitespace_after_them():
    types = {"<unk>": 2, "<s>": 3, "</s>": 4, "<|user|>": 3, "▁": 1, "a": 1, "\n": 1}
    keys = small_keys(types, "llama")
    assert tokenizer_of(name="Phi-3 Mini", **keys).encode("<|user|>\na") == [1, 3, 4, 5]
    assert tokenizer_of(name="Other", **keys).encode("<|user|>\na") == [1, 3, 4, 6, 5]


def test_an_ordinary_token_that_pads_stays_ordinary():
    keys = small_keys({"!": 1, "!!": 1}, pre="qwen2", padding_token_id=0, merges=["! !"])
    assert tokenizer_of(**keys).encode("!!") == [1]


def test_a_real_template_writes_the_same_text_between_one_bos_and_one_eos():
    def render(template, content):
        messages = [say("user", content), say("assistant", content)]
        tokens = {"bos_token": "<B>", "eos_token": "<E>"}
        return render_jinja_template([messages], chat_template=template, **tokens)[0][0]

    edges = ["\n{{ messages[0].content }}\n\n", "  {% if 1 %}a{% endif %}\n  ", "a\r\n"]
    for template in [*edges, *(each for each in TEMPLATES.values() if "bos_token" in each)]:
        try:
            content = "Hi"
            text = render(template, content)
        except jinja2.TemplateError:  # it takes only parts
            content = [{"type": "text", "text": "Hi"}]
            text = render(template, content)
        expected = "<B>" + text.removeprefix("<B>").removesuffix("<E>") + "<E>"
        assert render(with_special_tokens(template, True, True), content) == expected
