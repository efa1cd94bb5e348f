"""transformers' two ways of running several requests, with fixed output lengths.

Models are typed as `Any`, because transformers' own types hide their generation methods.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers

# Takes a model, the prompts, the output length of each, and the sampling options.
Batching = Callable[[Any, list[list[int]], list[int], dict[str, Any]], None]

PAD_TOKEN = 0
NO_TOKEN = -1  # as the end-of-sequence id, it lets no reply end early


def generation_config(sampling: dict[str, Any], **more: Any) -> transformers.GenerationConfig:
    """Translates a workload's sampling options for transformers."""
    settings: dict[str, Any] = {"do_sample": False}
    if sampling["temperature"]:
        settings = {"do_sample": True, "top_k": 0} | sampling
    return transformers.GenerationConfig(
        eos_token_id=NO_TOKEN, pad_token_id=PAD_TOKEN, **settings, **more
    )


def padded_batch(
    model: Any, prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]
) -> None:
    """Runs `generate` on prompts padded on the left, until the longest output is done."""
    width = max(len(prompt) for prompt in prompts)
    ids = []
    mask = []
    for prompt in prompts:
        padding = width - len(prompt)
        ids.append([PAD_TOKEN] * padding + prompt)
        mask.append([0] * padding + [1] * len(prompt))

    result = model.generate(
        torch.tensor(ids),
        attention_mask=torch.tensor(mask),
        generation_config=generation_config(sampling, max_new_tokens=max(lengths)),
    )
    assert result.shape[1] == width + max(lengths)


def continuous_batching(
    model: Any, prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]
) -> None:
    """Runs the requests through transformers' continuous batching."""
    limits = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    with model.continuous_batching_context_manager(
        generation_config(sampling), continuous_batching_config=limits
    ) as manager:
        for prompt, length in zip(prompts, lengths, strict=True):
            manager.add_request(prompt, max_new_tokens=length)
        results = [manager.get_result(timeout=600) for _ in prompts]
        assert sum(len(result.generated_tokens) for result in results) == sum(lengths)
