"""A trainer's own tensors reach the families whose files fuse or rename them."""

import pytest
import torch

import tiny_families
from family_cases import PROMPTS
from helpers import greedy, replies
from microengine import Engine

NAMES = ["granite", "granite4", "granite4_moe", "smollm3", "phi3", "olmo3", "glm4_moe"]
NAMES += ["glm4_moe_lite", "ministral3", "gemma4_unified"]


@pytest.mark.grid
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_updated_weights_give_the_bits_of_a_new_engine(family, tmp_path, name):
    model = tiny_families.load(family(name))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter *= 1 + 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(tmp_path)
    tiny_families.make_tokenizer().save_pretrained(tmp_path)
    params = greedy(4, logprobs=1)
    with Engine(tmp_path) as engine:
        expected = replies(engine, PROMPTS, params)

    with Engine(family(name)) as engine:
        before = replies(engine, PROMPTS, params)
        for key, parameter in model.named_parameters():
            if key.startswith("lm_head") or "language_model" in key or not wraps_decoder(model):
                engine.update_weights({key: parameter})
        assert replies(engine, PROMPTS, params) == expected != before
        engine.update_weights(family(name))
        assert replies(engine, PROMPTS, params) == before


def wraps_decoder(model):
    return hasattr(model.config, "vision_config")
