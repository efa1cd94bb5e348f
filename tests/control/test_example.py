"""examples/policy_gradient.py trains, keeps the engine in step with the trainer, and repeats."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from microengine import Engine

PATH = Path(__file__).parents[2] / "examples/policy_gradient.py"


@pytest.fixture
def train(tiny, monkeypatch, capsys):
    """Runs three steps, and returns the largest logprob gap and the digest."""
    spec = importlib.util.spec_from_file_location("policy_gradient", PATH)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    # A random model is seldom right, and with no reward its weights would not move.
    example.reward = lambda reply, answer: float(reply < "a")
    monkeypatch.setattr(sys, "argv", ["", str(tiny()), "--steps=3", "--learning-rate=1e-3"])

    def train():
        example.main()
        *steps, digest = capsys.readouterr().out.splitlines()
        assert len(steps) == 3
        return max(float(re.search(r"max (\S+)", line)[1]) for line in steps), digest

    return train


def test_two_runs_agree_with_each_other_and_with_the_trainer(train, monkeypatch):
    gap, digest = train()
    assert gap < 1e-4
    assert train() == (gap, digest)

    monkeypatch.setattr(Engine, "update_weights", lambda engine, weights: None)
    stale_gap, stale_digest = train()
    assert stale_gap > 1e-2
    assert stale_digest != digest


def test_it_is_short():
    assert len(PATH.read_text().splitlines()) <= 80
