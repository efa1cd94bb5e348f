import io
import json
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
from microengine.cli import main as cli
from microengine.cli.flags import read_config
from microengine.cli.workloads import WORKLOADS

CONFIGS = Path(__file__).parent.parent / "configs"
GREEDY = ["--temperature", "0", "--max-tokens", "8", "--ignore-eos"]


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return cli.main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def expected(tiny):
    return reply(Engine(tiny()), "héllo", greedy(8)).text + "\n"


def test_generate_prints_the_reply_and_a_summary(run, tiny, expected):
    status, out, err = run("generate", tiny(), "--prompt", "héllo", *GREEDY)
    assert (status, out, len(err.splitlines())) == (0, expected, 3)
    assert re.search(f"on cpu, {INSTRUCTION_SETS[0]} kernels.*KV cache.*max_model_len=2048", err, re.DOTALL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_reads_standard_input(run, tiny, expected, encoding):
    assert run("generate", "--model", tiny(), *GREEDY, stdin="héllo\r\n".encode(encoding))[:2] == (0, expected)


def test_generate_escapes_what_the_locale_cannot_show(run, tiny, expected, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    assert not expected.isascii() and run("generate", tiny(), "--prompt", "héllo", *GREEDY)[0] == 0
    assert written.getvalue() == expected.encode("ascii", "backslashreplace")


def test_generate_chat_with_logprobs(run, tiny):
    output = Engine(tiny()).chat([{"role": "user", "content": "Hi"}], greedy(8, logprobs=0))[0].outputs[0]
    _, out, _ = run("generate", tiny(), "--chat", "--prompt", "Hi", "--logprobs", 0, *GREEDY)
    printed = [json.loads(line)["logprobs"][0]["logprob"] for line in out.removesuffix("\n").split("\n")]
    assert printed == [entry.logprob for entry in output.logprobs]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_config_file_and_flags_that_override_it(run, tiny, tmp_path, expected, encoding, newline):
    lines = [f"model = '{tiny()}'", "prompt = 'héllo'", "temperature = 0", "max-tokens = 2", "ignore_eos = true"]
    (config := tmp_path / "c.toml").write_text("\n".join(lines), encoding=encoding, newline=newline)
    assert run("generate", "--config", config, "--max-tokens", 8)[:2] == (0, expected)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_the_example_configs_suit_the_command_that_they_name(path):
    command = re.search(rf"# microengine (.*) --config configs/{path.name}", path.read_text())[1]
    assert read_config(path, cli._parser().parse_args(command.split()).structs)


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
    (config := tmp_path / "c.toml").write_bytes(content)
    status, _, err = run("serve", "--config", config)
    assert status == 2 and re.fullmatch(f"microengine: error: .*c.toml.*{cause}.*\n", err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: COMMAND"),
        (["generate", "TINY"], "prompt is empty"),
        (["generate", "TINY", "--prompt", "a", "--max-token", "3"], "did you mean '--max-tokens'"),
        (["generate", "TINY", "--prompt", "a", "--temperature", "nan"], "temperature must be a finite number"),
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
    assert (status, out) == (2, "") and re.fullmatch(f"microengine: error: .*{cause}.*", err.splitlines()[-1])


def test_a_busy_port_is_reported_before_the_model_loads(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run("serve", "/no/such/folder", "--port", taken.getsockname()[1])
    assert status == 2 and "cannot listen on 127.0.0.1" in err


def test_bench_throughput(run, tiny):
    status, out, _ = run("bench", "throughput", tiny(max_position_embeddings=4096), "--repeats", 2, "--json")
    assert (status, {name: len(runs) for name, runs in json.loads(out).items()}) == (0, dict.fromkeys(WORKLOADS, 2))


def test_serve_answers_and_stops_on_ctrl_c(tiny, tmp_path, expected):
    command = [sys.executable, "-m", "microengine", "serve", tiny(), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("serving on"))
            body = {"prompt": "héllo", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
            assert httpx.post(f"{url}/completions", json=body).json()["choices"][0]["text"] + "\n" == expected
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1] == ""
        finally:
            process.kill()


def test_without_the_extension_the_engine_runs_and_says_so(run, tiny, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "microengine_kernels._portable", None)
    status, out, err = run("generate", tiny(), "--prompt", "héllo", *GREEDY)
    assert (status, out) == (0, expected)
    assert "C++ kernels are not installed" in err and "reference kernels" in err
    status, _, err = run("generate", tiny(), "--prompt", "a", "--cpu-kernels", "portable")
    assert status == 2 and "cpu_kernels='portable' cannot run here; this install has reference" in err
