"""A record's `model` picks its adapter."""

import json

import pytest

import tiny_loras
from helpers import greedy, reply
from microengine import Engine


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return tiny_loras.save(tiny(), tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def texts(tiny, adapter):
    """The replies to "a" without the adapter and with it."""
    texts = []
    for model in (tiny(), adapter):
        with Engine(model) as engine:
            texts.append(reply(engine, "a", greedy(8)).text)
    assert texts[0] != texts[1]
    return texts


@pytest.fixture
def answer(run, tmp_path):
    def answer(model, content, *flags):
        (tmp_path / "in").write_text(content)
        files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
        run("generate", model, *files, "--temperature=0", "--max-tokens=8", "--ignore-eos", *flags)
        return [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]

    return answer


def json_lines(records):
    return "\n".join(map(json.dumps, records))


def batch_line(model):
    return {"url": "/v1/completions", "body": {"prompt": "a", "model": model}}


def test_a_record_names_an_adapter_the_model_or_neither(answer, tiny, adapter, texts):
    names = [None, "tuned", str(tiny()), "tunde"]
    records = [{"prompt": "a", "model": name} for name in names] + list(map(batch_line, names))
    lines = answer(tiny(), json_lines(records), "--lora-modules", f"tuned={adapter}")

    plain, tuned = texts
    assert [line["text"] for line in lines[:3]] == [plain, tuned, plain]
    assert lines[1]["extra"] == {"model": "tuned"}
    bodies = [line["response"]["body"] for line in lines[4:7]]
    assert [body["choices"][0]["text"] for body in bodies] == [plain, tuned, plain]
    assert [body["model"] for body in bodies] == [str(tiny()), "tuned", str(tiny())]
    assert [line["error"]["code"] for line in lines[3::4]] == ["model_not_found"] * 2


def test_a_table_names_it_in_a_column(answer, tiny, adapter, texts):
    lines = answer(tiny(), "prompt,Model\na,\na,tuned\n", "--lora-modules", f"tuned={adapter}")
    assert [line["text"] for line in lines] == texts


def test_a_peft_folder_applies_itself_whatever_a_record_names(answer, adapter, texts):
    records = [{"prompt": "a", "model": "other"}, batch_line("other")]
    plain_line, openai_line = answer(adapter, json_lines(records))
    assert plain_line["text"] == openai_line["response"]["body"]["choices"][0]["text"] == texts[1]
