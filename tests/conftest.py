import functools
import io
import os
import shutil
import sys
import tempfile

import huggingface_hub.constants
import pytest
import torch
import transformers

import tiny_checkpoints
import tiny_families
from helpers import REAL_MODEL
from microengine import Engine
from microengine.cli import main as cli
from microengine.diagnostics import self_check
from microengine_kernels import cuda
from ordered_dot import use_ordered_dot

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a tiny checkpoint, which tests share and must not change."""
    return functools.cache(
        lambda *args, **kwargs: tiny_checkpoints.save(tmp_path_factory.mktemp("m"), *args, **kwargs)
    )


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The same for the families that are not Llama-like."""
    return functools.cache(
        lambda name, *args: tiny_families.save(name, tmp_path_factory.mktemp(name), *args)
    )


@pytest.fixture
def folder(tiny, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def engine(tiny):
    with Engine(tiny(dtype=torch.bfloat16)) as engine:
        yield engine


@pytest.fixture(scope="session")
def real_engine():
    with Engine(REAL_MODEL) as engine:
        yield engine


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command line, and returns its status, output and errors."""

    def run(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return cli.main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def interpreted_triton(monkeypatch):
    """CPU tensors take the Triton kernels, in Triton's interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setattr(cuda, "runs_triton", lambda device: True)
    use_ordered_dot(monkeypatch)


@pytest.fixture
def interpreted_engine(interpreted_triton, monkeypatch):
    """The same without the trial at start-up, which takes the interpreter a minute."""
    monkeypatch.setattr("microengine.diagnostics.kernel_check.check_kernels", lambda *_: {})
    monkeypatch.setattr(self_check, "sampler_fault", lambda *_: None)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the tests that need a CUDA card, and only those"
    )
    parser.addoption(
        "--compile", action="store_true", help="also compile the CUDA kernels for each kind of card"
    )
    parser.addoption("--rounds", type=int, default=8, help="of the differential test")
    parser.addoption(
        "--large-models", action="store_true", help="also run the tests on models of gigabytes"
    )


def pytest_configure(config):
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # which stays where it is
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
    config.add_cleanup(functools.partial(shutil.rmtree, os.environ["XDG_CACHE_HOME"]))
    # The other tests hold the CPU's promises, and Triton cannot both interpret and compile in
    # one process.
    if not config.getoption("--gpu"):
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def pytest_itemcollected(item):
    """Of a grid, only the first case is quick."""
    if item.get_closest_marker("grid") and any(item.callspec.indices.values()):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(config, items):
    for flag, marker in (("--large-models", "large_model"), ("--compile", "compiles")):
        if not config.getoption(flag):
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if config.getoption("--gpu"):
        items[:] = on_gpu
    if not torch.cuda.is_available():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card and --gpu"))
