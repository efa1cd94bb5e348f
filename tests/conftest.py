import functools
import shutil

import pytest
import torch
import transformers

import tiny_checkpoints
from helpers import REAL_MODEL
from microengine import Engine

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a tiny checkpoint, which tests share and must not change."""
    return functools.cache(lambda *args, **kwargs: tiny_checkpoints.save(tmp_path_factory.mktemp("m"), *args, **kwargs))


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


@pytest.fixture(scope="session", autouse=True)
def auto_device_is_the_cpu():
    """The tests hold the CPU's promises, on a machine with a GPU too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
