"""The examples of docs/extending.md work as they are written."""

import json
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers

import tiny_checkpoints
from family_cases import assert_is_greedy
from helpers import greedy, reply
from microengine import Engine
from microengine.core import batch
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.core.worker import batch_builder
from microengine.diagnostics import trial
from microengine.models import registry
from microengine.server import protocols
from serving import GREEDY, HI, serving

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
FAMILY, DECLARATION, VALUE, PROTOCOL = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def module(monkeypatch):
    """Makes a module of this name from source."""

    def make(name, source):
        made = types.ModuleType(name)
        made.__package__ = name.rpartition(".")[0]
        monkeypatch.setitem(sys.modules, name, made)
        exec(source, vars(made))
        return made

    return make


def test_a_family_is_one_file_and_one_row(module, monkeypatch, tmp_path):
    seed_oss = module("microengine.models.families.seed_oss", FAMILY)
    monkeypatch.setitem(registry.FAMILIES, "seed_oss", registry.Family(seed_oss.describe))
    config = transformers.SeedOssConfig, {"head_dim": 16, "mlp_bias": True, "pad_token_id": None}
    monkeypatch.setitem(tiny_checkpoints.FAMILIES, "seed_oss", config)
    folder = tiny_checkpoints.save(tmp_path, "seed_oss")
    with Engine(folder, dtype="float32") as engine:
        assert engine.internals.core.runner.model.path == "native"
        output = reply(engine, [1, 2, 3], greedy(20, logprobs=0))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_is_greedy(oracle, output, input_ids=torch.tensor([[1, 2, 3]]))


def test_a_field_is_a_change_to_one_file(module, monkeypatch):
    source = Path(batch.__file__).read_text()
    source = source.replace("    slot_mapping: Array", f"    {DECLARATION}    slot_mapping: Array")
    source = source.replace("        seq_lens=ends,\n", f"        seq_lens=ends,\n        {VALUE}")
    module("microengine.core.batch", source)
    module("microengine.core.worker.batch_builder", Path(batch_builder.__file__).read_text())
    builder = module("microengine.diagnostics.trial", Path(trial.__file__).read_text())

    sequence = Sequence([1, 2, 3], 9)
    sequence.blocks = [0]
    built = builder.build_batch([Span(sequence, 0, 2, 3)], 4, torch.device("cpu"))
    assert built.attention.prompt_lens.tolist() == [3]
    # Graphs copy `tensors`, and the message to other ranks carries `arrays`.
    assert "prompt_lens" in built.tensors() and "prompt_lens" in built.host.arrays()


def test_a_protocol_is_one_module_and_one_row(module, monkeypatch, tiny):
    ask = module("microengine.server.protocols.ask", PROTOCOL)
    monkeypatch.setitem(protocols.ENDPOINTS, "/ask", protocols.Endpoint(ask.handle))
    with serving(tiny()) as server:
        chat = server.client.chat.completions.create(messages=HI, max_tokens=9, **GREEDY)
        body = {"question": "Hi", "limit": 9}
        whole = server.http.post("/ask", json=body).json()
        stream = server.http.post("/ask", json=body | {"stream": True}).text
        assert server.http.post("/ask", json={}).status_code == 400
    pieces = [json.loads(event[6:])["answer"] for event in stream.split("\n\n") if event]
    assert whole["answer"] == "".join(pieces) == chat.choices[0].message.content
