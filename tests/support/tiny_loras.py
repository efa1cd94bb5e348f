"""Random LoRA adapters that PEFT itself writes, and PEFT's own logprobs with them."""

import math
import warnings
import zlib

import peft
import torch

import tiny_families

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@torch.no_grad()
def save(base, out, seed=0, **settings):
    """Writes an adapter for the checkpoint in `base`. `settings` are those of `peft.LoraConfig`.

    It is strong enough to change the tokens. PEFT's own start would change nothing.
    """
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP}
    with warnings.catch_warnings(action="ignore"):  # of saved embeddings and tied layers
        model = peft.get_peft_model(_load(base), peft.LoraConfig(**defaults | settings))
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
                noise = torch.randn(parameter.shape, generator=generator)
                gain = 0.2 if ".lora_B" in name else 1
                parameter.copy_(gain * noise / math.sqrt(parameter.shape[-1]))
        model.save_pretrained(out)
    return out


@torch.no_grad()
def logprobs(base, adapter, token_ids):
    """Returns PEFT's `[tokens, vocabulary]` logprobs in float32. `adapter` may be None."""
    model = _load(base)
    if adapter:
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel.from_pretrained(model, adapter)
    return model(input_ids=torch.tensor([token_ids])).logits[0].log_softmax(-1)


def _load(base):
    return tiny_families.load(base, dtype=torch.float32, attn_implementation="eager")
