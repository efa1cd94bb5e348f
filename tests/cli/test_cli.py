import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from helpers import INSTRUCTION_SETS, greedy, reply
from microengine import Engine
from microengine.bench.workloads import WORKLOADS
from microengine.cli import main as cli
from microengine.cli.flags import read_config
from serving import serving

CONFIGS = Path(__file__).parents[2] / "configs"
GREEDY = ["--temperature", "0", "--max-tokens", "8", "--ignore-eos"]


@pytest.fixture(scope="module")
def expected(tiny):
    return reply(Engine(tiny()), "héllo", greedy(8)).text + "\n"


def test_generate_prints_the_reply_and_a_summary(run, tiny, expected):
    status, out, err = run("generate", tiny(), "--prompt", "héllo", *GREEDY)
    assert (status, out, len(err.splitlines())) == (0, expected, 7)  # three are the phases
    summary = f"on cpu, {INSTRUCTION_SETS[0]} kernels.*KV cache.*max_model_len=2048.*chat: "
    assert re.search(summary, err, re.DOTALL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_reads_standard_input(run, tiny, expected, encoding):
    piped = "héllo\r\n".encode(encoding)
    status, out, _ = run("generate", "--model", tiny(), *GREEDY, stdin=piped)
    assert (status, out) == (0, expected)


def test_generate_escapes_what_the_locale_cannot_show(run, tiny, expected, monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding="ascii"))
    assert not expected.isascii()
    assert run("generate", tiny(), "--prompt", "héllo", *GREEDY)[0] == 0
    assert written.getvalue() == expected.encode("ascii", "backslashreplace")


def test_generate_chat_with_logprobs(run, tiny):
    (result,) = Engine(tiny()).chat([{"role": "user", "content": "Hi"}], greedy(8, logprobs=0))
    _, out, _ = run("generate", tiny(), "--chat", "--prompt", "Hi", "--logprobs", 0, *GREEDY)
    deltas = [json.loads(line) for line in out.removesuffix("\n").split("\n")]
    printed = [delta["logprobs"][0]["logprob"] for delta in deltas]
    assert printed == [entry.logprob for entry in result.outputs[0].logprobs]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_a_config_file_and_flags_that_override_it(run, tiny, tmp_path, expected, encoding, newline):
    lines = [
        f"model = '{tiny()}'",
        "prompt = 'héllo'",
        "temperature = 0",
        "max-tokens = 2",
        "ignore_eos = true",
    ]
    config = tmp_path / "c.toml"
    config.write_text("\n".join(lines), encoding=encoding, newline=newline)
    assert run("generate", "--config", config, "--max-tokens", 8)[:2] == (0, expected)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_the_example_configs_suit_the_command_that_they_name(path):
    command = re.search(rf"# microengine (.*) --config configs/{path.name}", path.read_text())[1]
    assert read_config(path, cli.build_parser().parse_args(command.split()).structs)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"max_num_seq = 4", "did you mean 'max_num_seqs'"),
        (b"port = '80'", "port='80' is invalid"),
        (b"port = ", "not valid TOML"),
        (b"[engine]\nport = 1", "top level"),
        (b"block_size = 2\nblock-size = 4", "block_size is given twice"),
        (b"\n# caf\xe9", r"not UTF-8 \(line 2\)"),
        (b"temperature = 0", "unknown option 'temperature'"),
    ],
)
def test_bad_config_files(run, tmp_path, content, cause):
    config = tmp_path / "c.toml"
    config.write_bytes(content)
    status, _, err = run("serve", "--config", config)
    assert status == 2 and re.fullmatch(f"microengine: error: .*c.toml.*{cause}.*\n", err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["generate", "TINY"], "prompt is empty"),
        (["generate", "TINY", "--prompt", "a", "--max-token", "3"], "did you mean '--max-tokens'"),
        (
            ["generate", "TINY", "--prompt", "a", "--temperature", "nan"],
            "temperature must be a finite number",
        ),
        (["generate", "TINY", "--prompt", "a", "--seed", "x"], "invalid int value"),
        (["generate", "TINY", "--prompt", "a", "--stop-token-ids", "999"], "holds 999"),
        (["generate", "TINY", "--prompt", "a" * 99, "--num-kv-blocks", "2"], "99 tokens.*KV pool"),
        (["generate", "TINY", "a prompt"], "unexpected argument"),
        (["generate", "/no/such/folder", "--prompt", "a"], "neither a folder nor a hub name"),
        (["serve", "TINY", "--model", "x"], "give the model once"),
        (["serve", "model.gguf", "--port", "0"], "GGUF"),
        (["serve", "--config", "/no/such.toml"], "cannot read"),
        (["bench", "throughput", "TINY", "--max-model-len", "64"], "ended early: max_model_len=64"),
    ],
)
def test_bad_input_is_one_line(run, tiny, arguments, cause):
    status, out, err = run(*(tiny() if argument == "TINY" else argument for argument in arguments))
    assert (status, out) == (2, "")
    assert re.fullmatch(f"microengine: error: .*{cause}.*", err.splitlines()[-1])


def test_a_busy_port_is_reported_before_the_model_loads(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run("serve", "/no/such/folder", "--port", taken.getsockname()[1])
    assert status == 2 and "cannot listen on 127.0.0.1" in err


def test_bench_throughput(run, tiny):
    model = tiny(max_position_embeddings=4096)
    status, out, _ = run("bench", "throughput", model, "--repeats", 2, "--json")
    assert status == 0
    counts = {name: len(runs) for name, runs in json.loads(out).items()}
    assert counts == dict.fromkeys(WORKLOADS, 2)


def requests_in(log):
    """Leaves out each line's time, id and duration, and the line that a shutdown may add."""
    lines = re.sub(r"(?m)^\S+ req_\w+ | [0-9.]+ s\b", "", log).splitlines()
    return [line for line in lines if not line.startswith("waiting up to")]


@pytest.mark.slow
def test_serve_logs_no_text_and_drains_on_sigterm(tiny, tmp_path, expected):
    flags = ["--port", "0", "--served-model-name", "m"]
    command = [sys.executable, "-m", "microengine", "serve", tiny(), *flags]
    environment = os.environ | {"MICROENGINE_API_KEY": "k"}
    key = {"Authorization": "Bearer k"}
    body = {"model": "m", "prompt": "héllo", "temperature": 0, "max_tokens": 8, "ignore_eos": True}

    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=tmp_path, env=environment
    ) as process:
        try:
            announcement = next(line for line in process.stderr if line.startswith("serving on"))
            url = announcement.split()[-1] + "/completions"
            assert httpx.post(url, json=body).status_code == 401
            completion = httpx.post(url, json=body, headers=key).json()
            assert completion["choices"][0]["text"] + "\n" == expected

            long = body | {"max_tokens": 2000, "n": 4, "temperature": 1, "stream": True}
            with httpx.stream("POST", url, json=long, headers=key) as response:
                process.send_signal(signal.SIGTERM)
                assert response.read().endswith(b"data: [DONE]\n\n")

            _, log = process.communicate(timeout=60)
            assert requests_in(log) == [
                "POST /v1/completions 401 cause='the API key is missing or wrong'",
                "POST /v1/completions 200 6+8 tokens cached=0 finish=length",
                "POST /v1/completions 200 6+8000 tokens cached=0 finish=length",
            ]
            assert process.returncode == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_serve_ends_without_a_warning_with_a_media_model(family):
    command = [sys.executable, "-m", "microengine", "serve", family("qwen3_5"), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stderr if line.startswith("serving on"))
            assert httpx.get(announcement.split()[-1] + "/models").status_code == 200
            process.send_signal(signal.SIGTERM)
            _, log = process.communicate(timeout=60)
            assert requests_in(log) == ["GET /v1/models 200"]
            assert process.returncode == 0
        finally:
            process.kill()


def test_chat_keeps_the_conversation_and_ctrl_c_stops_only_the_reply(run, tiny, monkeypatch):
    asked = []
    stream = Engine.stream

    def interrupted_once(self, messages, params):
        asked.append([(message["role"], message["content"]) for message in messages])
        for count, delta in enumerate(stream(self, messages, params)):
            if len(asked) == 1 and count == 2:
                raise KeyboardInterrupt
            yield delta

    monkeypatch.setattr(Engine, "stream", interrupted_once)
    typed = b"one\n\n" + b"x" * 3000 + b"\ntwo\n/clear\nthree\n"
    flags = ["--system", "s", "--allowed-token-ids", 64, *GREEDY]
    status, out, err = run("chat", tiny(), *flags, stdin=typed)

    assert (status, out.split()) == (0, ["aa", "a" * 8, "a" * 8])
    assert "max_model_len=2048" in err.splitlines()[-1]
    assert asked[2] == [("system", "s"), ("user", "one"), ("assistant", "aa"), ("user", "two")]
    assert asked[3] == [("system", "s"), ("user", "three")]


def test_a_chat_template_from_a_file(run, tiny, tmp_path, expected):
    template = tmp_path / "t.jinja"
    template.write_text("{{ messages[0].content }}", encoding="utf-16")
    flags = ["--chat", "--chat-template", template, "--prompt", "héllo", *GREEDY]
    assert run("generate", tiny(), *flags)[1] == expected

    for given, cause in (("missing.jinja", "cannot read"), ("{{ messages", "invalid at line 1")):
        status, _, err = run("generate", tiny(), "--chat-template", given, "--prompt", "a")
        assert status == 2 and cause in err


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_bench_serve(run, tiny, tmp_path, endpoint):
    with serving(tiny(), api_key="k") as server:
        url = f"{server.http.base_url}/v1"
        flags = ["bench", "serve", "--base-url", url, "--endpoint", endpoint, "--json"]
        flags += ["--input-len", 3, "--num-prompts", 6, "--request-rate", 500]
        plot = tmp_path / "p.png"

        status, out, _ = run(*flags, "--api-key", "k", "--output-len", 30, "--plot", plot)
        report = json.loads(out)
        assert (status, report["completed"]) == (0, 6)
        assert plot.read_bytes().startswith(b"\x89PNG")
        assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(180)
        for latency in report["latency_ms"].values():
            assert 0 <= latency["p50"] <= latency["p90"] <= latency["p99"]

        status, out, err = run(*flags, "--api-key", "k", "--output-len", 999)
        assert (status, json.loads(out)["failed"]) == (1, 6) and "HTTP 400" in err
        assert run(*flags)[0] == 2


def test_bench_sampler(run):
    flags = ["--rows", 2, "--vocab-size", 300, "--repeats", 1, "--json"]
    status, out, _ = run("bench", "sampler", *flags)
    assert status == 0
    assert [json.loads(line)["logits"] for line in out.splitlines()] == ["peaked", "flat"]


def test_without_the_extension_the_engine_runs_and_says_so(run, tiny, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "microengine_kernels._portable", None)
    status, out, err = run("generate", tiny(), "--prompt", "héllo", *GREEDY)
    assert (status, out) == (0, expected)
    assert "C++ kernels are not installed" in err and "reference kernels" in err
    status, _, err = run("generate", tiny(), "--prompt", "a", "--cpu-kernels", "portable")
    assert status == 2
    assert "cpu_kernels='portable' cannot run here; this install has reference" in err
