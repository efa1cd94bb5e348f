import json
import subprocess
import sys

import pytest

from helpers import greedy, replies, wait_until
from microengine import Engine
from microengine.cli.jobs import json_values

GREEDY = ["--temperature", "0", "--max-tokens", "4", "--ignore-eos"]
PROMPTS = ["héllo", '[INST] say "a"\u2028b', "  {x}"]
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
FORMS = {
    "in.txt": "\n\n".join(PROMPTS) + "\n \n",
    "in.jsonl": "\n\n".join(json.dumps(each, ensure_ascii=False) for each in OBJECTS),
    "in.json": json.dumps(OBJECTS, indent=2),
    "strings": json.dumps(PROMPTS),
    "pretty.jsonl": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
}


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def generate(run, tiny, tmp_path):
    """Answers a file of this name and content, and returns the status, results and errors."""

    def generate(name, content, *flags):
        source = tmp_path / name
        target = tmp_path / "out"
        source.write_bytes(content)
        status, _, err = run("generate", tiny(), "--input", source, "--output", target, *flags)
        return status, results(target) if target.exists() else None, err

    return generate


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")],
)
def test_files_as_people_save_them(generate, tiny, monkeypatch, name, encoding, newline):
    monkeypatch.setattr(json_values, "_CHUNK_CHARS", 24)
    monkeypatch.setattr("microengine.text.encoding._HEAD_BYTES", 24)
    status, lines, _ = generate(name, FORMS[name].replace("\n", newline).encode(encoding), *GREEDY)
    expected = [output.text for output in replies(Engine(tiny()), PROMPTS, greedy(4))]
    assert (status, [line["text"] for line in lines]) == (0, expected)


def test_each_bad_line_gets_an_error_record(generate, tiny):
    batch = {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions"}
    hello = [{"role": "user", "content": "Hi"}]
    lines = [
        json.dumps(batch | {"body": {"model": "gpt-4o", "messages": hello, "n": 2}}).encode(),
        b'{"prompt": "a"',
        b'{"id": 7, "prompt": "a", "top_q": 1}',
        b'{"prompt": "caf\xe9"}',
        json.dumps(batch | {"url": "/v1/embeddings", "body": {}}).encode(),
        b'{"prompt": "a", "stream": true}',
        b'{"prompt": "Hi", "max_tokens": 2}',
    ]
    status, (first, *bad, last), err = generate("in.jsonl", b"\n".join(lines), "--chat", *GREEDY)
    assert status == 1 and "line 4: it is not UTF-8" in err and "5 of the records" in err
    causes = ["not valid JSON", "did you mean", "UTF-8", "must POST to", "stream"]
    for result, cause in zip(bad, causes, strict=True):
        assert cause in result["error"]["message"]
    assert [(result["line"], result["custom_id"]) for result in bad[:2]] == [(2, None), (3, 7)]

    assert first["custom_id"] == "b"
    assert first["response"]["status_code"] == 200
    assert first["error"] is None

    engine = Engine(tiny())
    expected = engine.chat(hello, greedy(4))[0].outputs[0].text
    choices = first["response"]["body"]["choices"]
    assert [choice["message"]["content"] for choice in choices] == [expected] * 2
    assert last["text"] == engine.chat(hello, greedy(2))[0].outputs[0].text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'["a",\n"b" x "c"]', "rest of the file"), (b'["a",\n"b",', "cut short")],
)
def test_a_broken_array_says_so(generate, content, cause):
    status, lines, _ = generate("in.json", content, *GREEDY)
    assert (status, len(lines), lines[2]["line"]) == (1, 3, 2)
    assert cause in lines[2]["error"]["message"]


def test_an_output_file_is_never_overwritten_or_mixed(generate, run, tiny, tmp_path):
    assert generate("in.txt", b"\n")[:2] == (2, None)
    _, lines, _ = generate("in.txt", b"a\nb\n", *GREEDY)
    for content, flags, cause in (
        (b"a\nb\n", [], "--resume"),
        (b"a\nc\n", ["--resume"], "line 2 of"),
    ):
        status, after, err = generate("in.txt", content, *flags)
        assert (status, after) == (2, lines) and cause in err

    notes = tmp_path / "notes"
    notes.write_text("no newline")
    files = ["--input", tmp_path / "in.txt", "--output", notes]
    assert run("generate", tiny(), *files, "--resume")[0] == 2
    assert notes.read_text() == "no newline"


@pytest.mark.slow
def test_resuming_after_a_kill_loses_and_doubles_nothing(run, tiny, tmp_path):
    source = tmp_path / "in.txt"
    target = tmp_path / "out"
    prompts = [f"prompt {index}" for index in range(1500)]
    source.write_text("\n".join(prompts))
    files = ["--input", source, "--output", target]
    arguments = ["generate", tiny(), *files, "--max-num-seqs", "2", "--resume", *GREEDY]

    with subprocess.Popen([sys.executable, "-m", "microengine", *arguments]) as process:
        wait_until(lambda: target.exists() and target.stat().st_size > 3000)
        process.kill()
    torn = target.read_bytes()[:-20]
    target.write_bytes(torn)
    assert torn.count(b"\n") < 1400

    assert run(*arguments)[0] == 0
    expected = [output.text for output in replies(Engine(tiny()), prompts, greedy(4))]
    written = [(result["line"], result["text"]) for result in results(target)]
    assert written == list(enumerate(expected, start=1))


def test_a_stray_nul_fails_its_line_and_is_not_taken_for_utf_16(generate):
    _, (first, second), _ = generate("in.txt", b"fixed width\0\nplain\n", *GREEDY)
    assert "not UTF-8 text" in first["error"]["message"] and second["usage"]["prompt_tokens"] == 5
