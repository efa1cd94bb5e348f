import shutil

import pytest

import tiny_loras


@pytest.fixture(scope="session")
def lora(tmp_path_factory):
    """Returns the folder of an adapter, which tests share and must not change."""
    saved = {}

    def lora(base, **settings):
        key = repr((base, settings))
        if key not in saved:
            saved[key] = tiny_loras.save(base, tmp_path_factory.mktemp("lora"), **settings)
        return saved[key]

    return lora


@pytest.fixture
def adapter(tiny, lora, tmp_path):
    """An adapter for the tiny Llama that the test may change."""
    return shutil.copytree(lora(tiny()), tmp_path / "adapter")


@pytest.fixture
def modules(lora):
    """Returns three adapters for a Llama-like model, with other ranks and targets, by name."""

    def modules(base):
        return {
            "all": lora(base),
            "narrow": lora(base, seed=1, r=1, target_modules=["v_proj", "up_proj"]),
            "wide": lora(
                base,
                r=18,
                lora_alpha=72,
                target_modules=[*tiny_loras.ATTENTION, "lm_head"],
                save_embedding_layers=False,
            ),
        }

    return modules
