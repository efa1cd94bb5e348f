"""Measures transformers' `generate_batch` on the job on its standard input, for run.py."""

import sys
import time
from typing import Any

import msgspec
import torch
import transformers

from bench.gpu.job import Job, Requests, report
from bench.peers.transformers_batching import generation_config


def generation_seconds(model: Any, requests: Requests, vocab_size: int) -> float:
    """Returns the time for the requests' output tokens, at the rate of one run.

    `generate_batch` takes one output length for all requests, so each gets the mean.
    """
    num_tokens = sum(requests.output_lengths)
    mean_length = num_tokens // len(requests.output_lengths)
    config = generation_config(requests.sampling, max_new_tokens=mean_length)
    if model.device.type == "cuda":
        limits = transformers.ContinuousBatchingConfig()
    else:
        limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
    prompts = requests.prompts(vocab_size, repeat=1)

    started = time.perf_counter()
    results = model.generate_batch(prompts, config, limits, progress_bar=False)
    seconds = time.perf_counter() - started
    return seconds * num_tokens / sum(len(result.generated_tokens) for result in results.values())


def main() -> None:
    job = msgspec.json.decode(sys.stdin.read(), type=Job)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        job.folder, dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    model.to(job.device)
    for name, workload in job.workloads.items():
        report(name, generation_seconds(model, workload.requests, job.vocab_size))


if __name__ == "__main__":
    main()
