"""Random LoRA adapters that PEFT itself writes, and PEFT's own logprobs with them.

PEFT is imported late, since it imports Triton, which must first be told whether to interpret.
"""

import math
import warnings
import zlib

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_families

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@torch.no_grad()
def save(base, out, seed=0, save_embedding_layers="auto", num_added=0, **settings):
    """Writes an adapter for the checkpoint in `base`. `settings` are those of `peft.LoraConfig`.

    It is strong enough to change the tokens. PEFT's own start would change nothing.
    """
    import peft

    defaults = {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP}
    with warnings.catch_warnings(action="ignore"):  # of saved embeddings and tied layers
        model = peft.get_peft_model(_load(base, num_added), peft.LoraConfig(**defaults | settings))
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
            if ".modules_to_save." in name or ".trainable_tokens_delta" in name:
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
            elif ".lora_" in name:
                noise = torch.randn(parameter.shape, generator=generator)
                gain = 0.2 if ".lora_B" in name else 1
                parameter.copy_(gain * noise / math.sqrt(parameter.shape[-1]))
        model.save_pretrained(out, save_embedding_layers=save_embedding_layers)
    return out


def tokenizer_with(base, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(tokens)
    return tokenizer


def edit_tensors(adapter, change):
    """`change` takes an adapter's tensors by name, and returns those to store."""
    path = adapter / "adapter_model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)


@torch.no_grad()
def logprobs(base, adapter, token_ids, num_added=0):
    """Returns PEFT's `[tokens, vocabulary]` logprobs in float32. `adapter` may be None."""
    import peft

    model = _load(base, num_added)
    if adapter:
        with warnings.catch_warnings(action="ignore"):
            model = peft.PeftModel.from_pretrained(model, adapter)
    return model(input_ids=torch.tensor([token_ids])).logits[0].log_softmax(-1)


def _load(base, num_added):
    model = _load_base(base)
    if num_added:
        model.resize_token_embeddings(model.config.vocab_size + num_added, mean_resizing=False)
    return model


def _load_base(base):
    return tiny_families.load(base, dtype=torch.float32, attn_implementation="eager")


def replies(engine, prompts, params, choices):
    """Returns each prompt's first reply. `choices` is the call's `lora_request`."""
    results = engine.generate(prompts, params, lora_request=choices)
    return [result.outputs[0] for result in results]


def reply(engine, prompt, params, choice):
    return replies(engine, [prompt], params, choice)[0]


def alone(engine, prompts, params, choices):
    return [reply(engine, *request) for request in zip(prompts, params, choices, strict=True)]
