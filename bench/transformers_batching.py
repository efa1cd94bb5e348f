"""transformers' two ways of running several requests, with fixed output lengths."""

from typing import Any

import torch
import transformers


def _config(sampling: dict[str, Any], **more: Any) -> Any:
    drawn = (
        {"do_sample": True, "top_k": 0, **sampling}
        if sampling["temperature"]
        else {"do_sample": False}
    )
    return transformers.GenerationConfig(eos_token_id=-1, pad_token_id=0, **drawn, **more)


def padded_batch(
    model: Any, prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]
) -> None:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    result = model.generate(
        ids, generation_config=_config(sampling, max_new_tokens=max(lengths)), attention_mask=mask
    )
    assert result.shape[1] == width + max(lengths)


def continuous_batching(
    model: Any, prompts: list[list[int]], lengths: list[int], sampling: dict[str, Any]
) -> None:
    limits = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    with model.continuous_batching_context_manager(
        _config(sampling), continuous_batching_config=limits
    ) as manager:
        for prompt, length in zip(prompts, lengths, strict=True):
            manager.add_request(prompt, max_new_tokens=length)
        assert sum(len(manager.get_result(timeout=600).generated_tokens) for _ in prompts) == sum(
            lengths
        )
