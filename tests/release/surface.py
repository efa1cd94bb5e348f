"""Describes what a program can rely on, as sorted lines of text.

It uses only the public API, the command line and HTTP, so it runs on any commit. To pin a
release, install it and run `python tests/release/surface.py FOLDER` with its
`tests/support` on the path.
"""

import contextlib
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

import tiny_checkpoints

COMMAND = [sys.executable, "-m", "microengine"]
SUBCOMMANDS = [
    "serve",
    "generate",
    "chat",
    "doctor",
    "tune",
    "bench throughput",
    "bench sampler",
    "bench serve",
]
PROTOCOL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")

MESSAGES = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
SHORT = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
RESPONSE = {"input": "Hi", "temperature": 0, "max_output_tokens": 3}
MESSAGE = {"messages": MESSAGES, "temperature": 0, "max_tokens": 3}
CALL = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
POSTS = {
    "completion": ("/v1/completions", SHORT | {"prompt": "Hi", "logprobs": 1}),
    "scored completion": ("/v1/completions", SHORT | {"prompt": "Hi", "prompt_logprobs": 1}),
    "streamed completion": ("/v1/completions", SHORT | STREAMED | {"prompt": "Hi", "logprobs": 1}),
    "chat": (
        "/v1/chat/completions",
        SHORT | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1},
    ),
    "streamed chat": ("/v1/chat/completions", SHORT | STREAMED | {"messages": MESSAGES}),
    "call": ("/v1/chat/completions", CALL | {"messages": MESSAGES}),
    "streamed call": ("/v1/chat/completions", CALL | STREAMED | {"messages": MESSAGES}),
    "refusal": ("/v1/completions", {"prompt": "Hi", "temperature": -1}),
    "other model": ("/v1/completions", {"prompt": "Hi", "model": "other"}),
    "tokenize": ("/tokenize", {"prompt": "Hi"}),
    "detokenize": ("/detokenize", {"tokens": [1, 2]}),
    "completion's ids": ("/v1/completions", SHORT | {"prompt": "Hi", "return_token_ids": True}),
    "chat's ids": (
        "/v1/chat/completions",
        SHORT | {"messages": MESSAGES, "return_token_ids": True},
    ),
    "response": ("/v1/responses", RESPONSE),
    "streamed response": ("/v1/responses", RESPONSE | {"stream": True}),
    "message": ("/v1/messages", MESSAGE),
    "streamed message": ("/v1/messages", MESSAGE | {"stream": True}),
    "refused message": ("/v1/messages", MESSAGE | {"temperature": -1}),
    "count": ("/v1/messages/count_tokens", {"messages": MESSAGES}),
    "no such folder": ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "absent"}),
    "no such adapter": ("/v1/unload_lora_adapter", {"lora_name": "a"}),
    "reload": ("/reload_weights", {"weights_path": "."}),
    "reset": ("/reset_prefix_cache", {}),
    "pause": ("/pause", {"mode": "wait", "clear_cache": False}),
    "resume": ("/resume", {}),
    "sleep": ("/sleep", {"level": 1}),
    "wake": ("/wake_up", {"tags": ["weights", "kv_cache"]}),
}
GETS = ["/v1/models", "/health", "/metrics", "/is_paused", "/is_sleeping"]
# A job's manifest knows the model by its bytes, so the model is pinned too, and must be small.
JOB_MODEL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}


def python_api():
    for module_name in ("microengine", "microengine.ray"):
        module = importlib.import_module(module_name)
        for name in module.__all__:
            path, value = f"{module_name}.{name}", getattr(module, name)
            yield path
            yield from describe_class(path, value) if inspect.isclass(value) else ()
            yield from describe_function(path, value) if inspect.isfunction(value) else ()


def describe_class(path, kind):
    if issubclass(kind, dict):
        yield from (f"{path} has key {key}" for key in kind.__annotations__)
        return
    if issubclass(kind, Exception):
        yield from (f"{path} is a {base.__name__}" for base in kind.__mro__[1:])
    yield from describe_parameters(path, kind)
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") or name in PROTOCOL_METHODS:
            yield f"{path}.{name}"
            if inspect.isfunction(member):
                yield from describe_function(f"{path}.{name}", member)


def describe_function(path, function):
    if inspect.iscoroutinefunction(function):
        yield f"{path} is awaited"
    elif inspect.isasyncgenfunction(function):
        yield f"{path} is iterated asynchronously"
    else:
        yield f"{path} is called"
    yield from describe_parameters(path, function)


def describe_parameters(path, function):
    """A new parameter that is required changes the last line, and an optional one does not."""
    required = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path} takes {parameter.kind.description} arguments"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{path} takes {parameter.name} at place {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{path} takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{path} has the default {parameter.name}={parameter.default!r}"
    yield f"{path} requires ({', '.join(required)})"


def flags():
    for subcommand in SUBCOMMANDS:
        text = subprocess.check_output([*COMMAND, *subcommand.split(), "--help"], text=True)
        if "[MODEL]" in text:
            yield f"{subcommand} MODEL"
        for heading in re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE):
            for spelling in heading.split(", "):
                flag, _, value = spelling.partition(" ")
                if value.startswith("{"):
                    yield from (f"{subcommand} {flag} {each}" for each in value[1:-1].split(","))
                else:
                    yield f"{subcommand} {flag}" + " VALUE" * bool(value)


@contextlib.contextmanager
def server(model):
    command = [*COMMAND, "serve", str(model), "--port", "0", "--device", "cpu"]
    command += ["--control-folder", str(model)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stderr if line.startswith("serving on"))
            url = announcement.split()[-1].removesuffix("/v1")
            with httpx.Client(base_url=url, timeout=120) as client:
                yield client
        finally:
            process.kill()


def json_paths(value, path=""):
    """The place and type of each value. Nulls count only as places, and keys that are data as *."""
    yield path
    if isinstance(value, dict):
        keyed_by_token = path.endswith(("logprobs.top_logprobs[]", "prompt_logprobs[]"))
        for key, item in value.items():
            yield from json_paths(item, f"{path}.{'*' if keyed_by_token else key}")
    elif isinstance(value, list):
        for item in value:
            yield from json_paths(item, f"{path}[]")
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def describe_response(name, response):
    kind = response.headers.get("content-type", "").partition(";")[0]
    yield f"{name}: status {response.status_code} {kind}".strip()
    if kind == "application/json":
        yield from (f"{name}: reply{path}" for path in json_paths(response.json()))
    elif kind == "text/event-stream":
        events = re.findall(r"^data: (.*)", response.text, re.MULTILINE)
        kinds = re.findall(r"^event: (.*)", response.text, re.MULTILINE)
        yield from (f"{name}: has the event {kind}" for kind in kinds)
        last = kinds[-1] if kinds else events.pop()
        yield f"{name}: ends with {last}"
        for event in events:
            yield from (f"{name}: event{path}" for path in json_paths(json.loads(event)))
    else:
        for metric in re.findall(r"^# TYPE (.*)", response.text, re.MULTILINE):
            yield f"{name}: {metric}"


def routes(model):
    with server(model) as client:
        for name, (route, body) in POSTS.items():
            yield from describe_response(f"POST {route}, {name}", client.post(route, json=body))
        for route in GETS:
            yield from describe_response(f"GET {route}", client.get(route))


def run_batch(model, folder, *more):
    """Answers `folder`'s prompts.jsonl under its config.toml."""
    files = ["--config", "config.toml", "--input", "prompts.jsonl", "--output", "output.jsonl"]
    command = [*COMMAND, "generate", str(model), *files, *more]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def describe_batch_output(path):
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        result = json.loads(line)
        yield f"line {number}: is {result['id']}, {result['custom_id']}, {result['line']}"
        yield f"line {number}: says {result.get('text')!r}, and carries {result.get('extra')}"
        yield from (f"line {number}: result{path}" for path in json_paths(result))


def pin(folder):
    """`folder` holds a config.toml and a prompts.jsonl, and gets the rest."""
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_checkpoints.save(Path(scratch, "model"))
        tiny_checkpoints.save(folder / "model", **JOB_MODEL)
        run_batch("model", folder)
        output = folder / "output.jsonl"
        parts = {
            "python": python_api(),
            "flags": flags(),
            "routes": routes(model),
            "batch": describe_batch_output(output),
        }
        for name, lines in parts.items():
            (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))
        # As a kill leaves it: some whole lines, and half of the next.
        *whole, torn = output.read_bytes().splitlines(keepends=True)[:5]
        output.write_bytes(b"".join(whole) + torn[: len(torn) // 2])


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
