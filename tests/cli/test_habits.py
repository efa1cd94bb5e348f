"""Other engines' command lines, and what people do at a terminal."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from helpers import wait_until
from microengine.cli import main as cli
from microengine.errors import meant_by
from microengine.server.loading import answering_health
from microengine.text.encoding import open_text

COMMAND = [sys.executable, "-m", "microengine"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve -m m.gguf -c 2048", {"model": "m.gguf", "max_model_len": 2048}),
        ("serve -hf org/m:Q8_0 --port 8080 -c 0", {"model": "org/m:Q8_0", "port": 8080}),
        ("serve m --ctx-size=8K -np 4", {"model": "m", "max_model_len": 8192, "max_num_seqs": 4}),
        (
            "serve m -tp 2 --dtype half",
            {"model": "m", "tensor_parallel_size": 2, "dtype": "float16"},
        ),
        ("serve a_b --max_model_len 8k", {"model": "a_b", "max_model_len": 8000}),
        ("generate -p a_b --temp 0 --stop=-c", {"prompt": "a_b", "temperature": 0, "stop": ["-c"]}),
    ],
)
def test_their_spellings(line, expected):
    assert cli._given_options(cli._parse(line.split())) == expected


def test_flags_that_are_not_needed_draw_a_note_each(capsys):
    line = "serve --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser=qwen3 "
    assert cli._given_options(cli._parse(f"{line} -ngl -1 --jinja m".split())) == {"model": "m"}
    assert len(capsys.readouterr().err.splitlines()) == 5


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-m m.gguf -c 2048", "microengine serve -m"),
        ("serve m --kv-cache-dtype fp8", "--dtype"),
        ("serve m --generation-config vllm", "a call's own options"),
        ("serve -m m.gguf --embedding --pooling cls -ub 8192", "only generates"),
        ("serve -m m.gguf --grammar-file g.gbnf", "guided_grammar"),
        ("serve m --temp 0", "send it with each call"),
        ("serve m --max-modle-len 9", "did you mean '--max-model-len'"),
        ("serve m --cache-size 9", "the options are"),
        ("serve m --quantization awq", "read from its files"),
    ],
)
def test_others_say_what_to_write(run, line, advice):
    status, _, errors = run(*line.split())
    assert status == 2 and advice in errors


def test_a_suggestion_is_never_unrelated():
    known = ["block_size", "max_tokens", "min_tokens", "top_p", "tensor_parallel_size"]
    for name in ("ctx_size", "batch_size", "num_tokens", "tokens", "data_parallel_size"):
        assert meant_by(name, known) is None
    for name in ("max_token", "maxTokens", "max_new_tokens", "max_toekns"):
        assert meant_by(name, known) == "max_tokens"


def test_the_version_and_the_log_level(run, tiny, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert re.fullmatch(r"microengine \d\S+\n", capsys.readouterr().out)
    assert "loading" in run("generate", tiny(), "--prompt", "a")[2]
    assert run("generate", tiny(), "--prompt", "a", "--log-level", "warning")[2] == ""


def job(run, tiny, tmp_path, name, content, *flags):
    source, output = tmp_path / name, tmp_path / "out.jsonl"
    source.write_text(content)
    files = ["--input", source, "--output", output, "--max-tokens", 3, "--temperature", 0]
    status, _, errors = run("generate", tiny(), *files, *flags)
    lines = output.read_text().split("\n")[:-1] if output.exists() else []
    return status, list(map(json.loads, lines)), errors


def test_a_datasets_keys_are_carried_and_the_job_is_summed_up(run, tiny, tmp_path):
    keys = {"reasoning": "r", "tokens": 3, "document": "d", "step": 1, "num_tokens": 2}
    records = [
        {"prompt": "a", **keys},
        {"prompt": "a", "guided_regex": "abcdef"},
        {"prompt": "a", "guided_regex": "a"},
        {"prompt": "a", "temprature": 1},
    ]
    status, lines, errors = job(
        run, tiny, tmp_path, "in.jsonl", "\n".join(map(json.dumps, records))
    )
    assert status == 1 and lines[0]["extra"] == keys
    assert "records: 4; failed: 1; new replies by finish reason: length 2, stop 1" in errors
    assert "1 structured replies were cut short" in errors


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'Id;Full Name;city\n7;"{Ana}";Lima\n'),
        ("in.txt", "city,full name\nLima,{Ana}\n"),
        ("in.jsonl", '{"full name": "{Ana}", "city": "Lima"}\n'),
    ],
)
def test_a_prompt_template(run, tiny, tmp_path, name, content):
    template = ["--prompt-template", "{{{full name}}} of {City}"]
    _, (line,), _ = job(run, tiny, tmp_path, name, content, *template)
    plain = ["--prompt", "{{Ana}} of Lima", "--max-tokens", 3, "--temperature", 0]
    assert line["text"] + "\n" == run("generate", tiny(), *plain)[1]
    assert line["usage"]["prompt_tokens"] == 15 and line["extra"]["city"] == "Lima"

    other = ["--prompt-template", "{full name}", "--resume"]
    assert "cannot resume" in job(run, tiny, tmp_path, name, content, *other)[2]


@pytest.mark.parametrize("template", ["{a} {c}", "no column", '{a} as {"b": 1}', "{a"])
def test_a_template_that_does_not_fit_is_refused_at_once(run, tiny, tmp_path, template):
    flags = ["--prompt-template", template]
    status, lines, errors = job(run, tiny, tmp_path, "in.csv", "a,b\n1,2\n", *flags)
    assert (status, lines) == (2, []) and "--prompt-template" in errors


@pytest.mark.parametrize("first", [b"\n", b"\xef\xbb\xbf\r\n", b"\n{"])
def test_a_pipes_head_does_not_depend_on_its_writes(first):
    reading, writing = os.pipe()
    rest = b'{"prompt": "a"}\n'.removeprefix(first[-1:])
    os.write(writing, first)
    threading.Timer(0.05, os.write, [writing, rest]).start()
    file = open_text(Path(f"/dev/fd/{reading}"))
    os.close(writing)
    with file.stream:
        assert file.head.strip() == file.stream.read().strip() == '{"prompt": "a"}'
    os.close(reading)


def test_while_loading_health_is_503_and_other_requests_are_kept():
    with socket.create_server(("127.0.0.1", 0)) as listener, answering_health(listener) as held:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)) as waiting:
            waiting.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
            assert httpx.get(f"http://{host}:{port}/health").status_code == 503
            wait_until(lambda: len(held) == 1)
            with held.pop() as kept:
                assert kept.recv(99).startswith(b"GET /v1/models")


class Terminal:
    """A command on a pseudo-terminal of its own."""

    def __init__(self, *arguments):
        self._fd, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        self.text = ""
        self._seen = 0
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", *COMMAND, *map(str, arguments)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)

    def type(self, text):
        os.write(self._fd, text.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 60
        while not (match := re.compile(pattern).search(self.text, self._seen)):
            assert time.monotonic() < deadline and self._read(), self.text[-2000:]
        self._seen = match.end()
        return match

    def wait(self):
        while self._read():
            pass
        return self.process.wait()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def _read(self):
        with contextlib.suppress(OSError):  # it has ended
            if select.select([self._fd], [], [], 1)[0]:
                self.text += os.read(self._fd, 1 << 16).decode(errors="replace")
            return True
        return False


@pytest.mark.slow
def test_chat_on_a_terminal(tiny, tmp_path):
    # The template fails, and so shows what it was given.
    template = (
        "{% if messages[-1].content == 'show' %}"
        "{{ raise_exception(messages | map(attribute='content') | list) }}{% endif %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    flags = ["--chat-template", template, "--allowed-token-ids", 64, "--max-tokens", 3]
    ready = r"\x1b\[\?2004h"  # the prompt has asked the terminal to mark pasted text
    with contextlib.closing(Terminal("chat", tiny(), *flags)) as terminal:
        for keys, output in [
            ("/help\r", "forgets the conversation"),
            ("\x1b[200~one\ntwo\x1b[201~\r", "aaa"),
            ("never sent\x03", ""),
            ("show\r", r"\['one\\ntwo', 'aaa', 'show'\]"),
            ("\x1b[A\r", r"\['one\\ntwo', 'aaa', 'show'\]"),
            ("\x04", ""),
        ]:
            terminal.expect(ready)
            terminal.type(keys)
            terminal.expect(output)
        assert terminal.wait() == 0 and "weights:" in terminal.text


@pytest.mark.slow
def test_a_server_on_a_terminal_from_its_start_to_a_second_ctrl_c(tiny):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    model = tiny(max_position_embeddings=200_000)
    body = {"prompt": "a", "max_tokens": 190_000, "ignore_eos": True, "stream": True}
    with (
        contextlib.closing(Terminal("serve", model, "--port", port, "-np", 1)) as terminal,
        ThreadPoolExecutor() as pool,
    ):
        terminal.expect("starting")
        assert httpx.get(f"{url}/health").status_code == 503
        stream = pool.submit(httpx.post, f"{url}/v1/completions", json=body, timeout=60)
        terminal.expect("serving on")
        wait_until(lambda: re.search(r"requests_running\S+ 1", httpx.get(f"{url}/metrics").text))
        terminal.type("\x03")
        terminal.expect(r"waiting up to 300 seconds for the open requests \(1\)")
        terminal.type("\x03")
        *_, error, end = stream.result().text.split("data: ")
        assert "shutting down" in error and end == "[DONE]\n\n"
        assert terminal.wait() == 130 and "Traceback" not in terminal.text
