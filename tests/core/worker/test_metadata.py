import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from microengine.core.batch import AttentionState
from microengine.core.scheduler.plan import Span
from microengine.core.scheduler.sequence import Sequence
from microengine.diagnostics.trial import build_batch


@pytest.mark.parametrize(
    ("spans", "state"),  # (start, end, known tokens)
    [
        ([(9, 13, 10), (4, 5, 5)], "SPEC_DECODE"),
        ([(0, 3, 1)], "SPEC_DECODE"),
        ([(0, 5, 5), (0, 3, 9)], "PREFILL_NO_CACHE"),
        ([(0, 1, 1)], "PREFILL_NO_CACHE"),
        ([(9, 10, 10), (0, 1, 1), (3, 4, 8)], "DECODE_ONLY"),
        ([(4, 9, 9), (9, 10, 10), (0, 4, 4)], "PREFILL_CACHE_HIT"),
        ([(9, 13, 10), (0, 4, 4)], "PREFILL_CACHE_HIT"),
        ([(9, 10, 10), (0, 4, 8)], "CHUNKED_PREFILL"),
        ([(2, 4, 8)], "CHUNKED_PREFILL"),
    ],
)
def test_states(spans, state):
    assert AttentionState.of([Span(None, *span) for span in spans]).name == state


@pytest.fixture
def batch():
    decoding, chunked = Sequence(range(10, 16), 99), Sequence(range(20, 28), 99)
    decoding.blocks, chunked.blocks = [7, 2], [5]
    return build_batch([Span(decoding, 5, 6, 6), Span(chunked, 1, 4, 8)], 4, torch.device("cpu"))


def test_the_builder(batch):
    metadata = batch.attention
    assert batch.token_ids.tolist() == [15, 21, 22, 23]
    assert batch.positions.tolist() == [5, 1, 2, 3]
    assert batch.output_rows.tolist() == [0]
    assert metadata.slot_mapping.tolist() == [9, 21, 22, 23]
    assert metadata.block_tables.tolist() == [[7, 2], [5, 0]]
    assert metadata.query_start_loc.tolist() == metadata.query_start_loc_cpu.tolist() == [0, 1, 4]
    assert metadata.seq_lens.tolist() == metadata.seq_lens_cpu.tolist() == [6, 4]
    assert (metadata.query_lens.tolist(), metadata.num_computed_tokens.tolist()) == ([1, 3], [5, 1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        metadata.state = AttentionState.DECODE_ONLY


def test_a_tensor_on_the_wrong_device_is_refused_by_name(batch):
    fields = [
        (holder, name)
        for holder in (batch, batch.attention)
        for name, value in vars(holder).items()
        if torch.is_tensor(value)
    ]
    assert len(fields) == 21
    for holder, name in fields:
        with pytest.raises(ValueError, match=rf"\.{name} is on meta, but must be on cpu"):
            dataclasses.replace(holder, **{name: getattr(holder, name).to("meta")})


@pytest.mark.slow
def test_the_whole_engine_on_a_second_device(tiny):
    models = [str(tiny(family)) for family in ("odd_sizes", "mistral", "qwen2", "qwen3")]
    script = Path(__file__).parents[2] / "support/on_simulated_device.py"
    run = subprocess.run([sys.executable, script, *models], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(reports) == len(models)
    for report in reports:
        assert report["sim"] == report["offloaded"] == report["cpu"]
        assert report["stats"]["preemptions"] > 0
        assert [name for name, count in report["stats"]["steps"].items() if not count] == [
            "SPEC_DECODE"
        ]
        assert report["hidden_syncs"] == 0
        assert report["derived_on"] == ["sim:0", "sim:0"]
        assert report["refusal"] == "AttentionMetadata.seq_lens is on cpu, but must be on sim:0"

        assert (report["table auto"], report["table model"]) == ("cpu", "sim:0")
        for place in ("auto", "model"):
            short, long, many = report[f"traffic {place}"]
            assert short == long  # no history is sent
            assert [
                (step["to_device"], step["to_host"], step["sync"]) for step in (short, many)
            ] == [(1, 1, 0)] * 2
        assert report["traffic auto"][2]["to_host_bytes"] == 6 * report["vocab_size"] * 2
        assert (
            report["traffic model"][2]["to_host_bytes"] == 6 * (1 + 3 + 2) * 4
        )  # the token, its logprobs and ids

        assert report["waits"]["drafting steps"] > 1 and report["waits"]["waits"] == 0
        assert report["overlapped"].keys() | report["drafting"].keys() == {
            state.name for state in AttentionState
        }
        assert all(
            counts == [[1, 1, 0]]
            for run in ("overlapped", "drafting")
            for counts in report[run].values()
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3"])
def test_a_step_with_mtp_drafts_never_waits_for_a_second_device(family, name):
    script = Path(__file__).parents[2] / "support/on_simulated_device.py"
    report = json.loads(subprocess.check_output([sys.executable, script, "mtp", family(name)]))
    assert report["drafting steps"] == 5 and report["waits"] == report["sync"] == 0
    assert report["to_host"] == 6 + 5  # each step's tokens, and its drafts
