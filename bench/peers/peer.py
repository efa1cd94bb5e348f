"""Runs one peer for compare.py, in the peers' environment.

It reads a job as JSON from each line of standard input, and answers with the seconds that it took.
Each peer imports only its own library. Those have no types, so their objects are `Any`.
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Job(NamedTuple):
    prompts: list[list[int]]
    lengths: list[int]  # of each request's output
    sampling: dict[str, Any]
    scores: bool = False  # whether it asks for the prompts' perplexity, and not for a time


class Peer(Protocol):
    def run(self, job: Job) -> float:
        """Runs the job, and returns the seconds that it took, or the perplexity."""


@contextlib.contextmanager
def written_whole(target: Path) -> Iterator[Path]:
    """Yields a scratch path and then renames it, so that `target` is never half a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        yield scratch
        scratch.rename(target)


class LlamaCpp:
    """llama.cpp through its C API, with flash attention and a unified KV cache."""

    SPARE_TOKENS = 256
    # Both are in its favour: the stages after top-k are slow over a whole vocabulary.
    TOP_K = 40
    PENALISED_TOKENS = 64

    def __init__(self, source: Path, cache: Path, threads: int, weights: str) -> None:
        import llama_cpp as api

        from bench.peers.to_gguf import write_gguf

        path = source if source.is_file() else cache / f"{weights}.gguf"
        if not path.exists():
            with written_whole(path) as scratch:
                write_gguf(source, scratch, weights)

        api.llama_backend_init()
        self._api = api
        self._threads = threads
        options = api.llama_model_default_params()
        options.use_extra_bufts = weights != "as stored"  # whether it repacks quantised matrices
        self._model = api.llama_model_load_from_file(bytes(path), options)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._contexts: dict[tuple[int, int], Any] = {}  # by their sequences and tokens
        self._last_job: Job | None = None

    def run(self, job: Job) -> float:
        if job.scores:
            return math.exp(-statistics.mean(map(self._mean_logprob, job.prompts)))
        sequences = len(job.prompts)
        prompt_tokens = sum(len(prompt) for prompt in job.prompts)
        # A lone prompt that comes again is cached, as it would be in llama.cpp's server.
        cached = prompt_tokens - 1 if sequences == 1 and job == self._last_job else 0
        self._last_job = job
        context = self._context(sequences, prompt_tokens + sum(job.lengths), cached)
        samplers = [self._new_sampler(job.sampling, seed) for seed in range(sequences)]
        batch = self._api.llama_batch_init(prompt_tokens, 0, 1)

        started = time.perf_counter()
        self._generate(job, cached, context, samplers, batch)
        seconds = time.perf_counter() - started

        self._api.llama_batch_free(batch)
        for sampler in samplers:
            self._api.llama_sampler_free(sampler)
        return seconds

    def _mean_logprob(self, prompt: list[int]) -> float:
        import numpy

        api = self._api
        context = self._context(1, len(prompt), cached=0)
        batch = api.llama_batch_init(len(prompt), 0, 1)
        self._fill(batch, {0: prompt}, [0])
        for row in range(len(prompt)):
            batch.logits[row] = True
        if api.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")

        logprobs = []
        for row, token in enumerate(prompt[1:]):
            pointer = api.llama_get_logits_ith(context, row)
            logits = numpy.ctypeslib.as_array(pointer, (self._vocab_size,)).astype(float)
            logprobs.append(logits[token] - numpy.log(numpy.exp(logits).sum()))
        api.llama_batch_free(batch)
        return float(statistics.mean(logprobs))

    def _generate(
        self, job: Job, cached: int, context: Any, samplers: list[Any], batch: Any
    ) -> None:
        """Reads all prompts in one step, then decodes the unfinished sequences together."""
        api = self._api
        # The tokens that each sequence reads next.
        pending = {sequence: prompt[cached:] for sequence, prompt in enumerate(job.prompts)}
        positions = [cached] * len(job.prompts)
        remaining = list(job.lengths)

        while pending:
            last_rows = self._fill(batch, pending, positions)
            if api.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")

            for sequence, row in last_rows.items():
                pending[sequence] = [api.llama_sampler_sample(samplers[sequence], context, row)]
                remaining[sequence] -= 1
                if remaining[sequence] == 0:
                    del pending[sequence]
                    if pending:  # it frees cells that the others would attend over
                        api.llama_memory_seq_rm(api.llama_get_memory(context), sequence, -1, -1)

    @staticmethod
    def _fill(batch: Any, pending: dict[int, list[int]], positions: list[int]) -> dict[int, int]:
        """Puts the tokens in the batch and advances `positions`. Returns each one's last row."""
        last_rows = {}
        row = 0
        for sequence, tokens in pending.items():
            for token in tokens:
                batch.token[row] = token
                batch.pos[row] = positions[sequence]
                batch.logits[row] = False
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                positions[sequence] += 1
                row += 1
            batch.logits[row - 1] = True
            last_rows[sequence] = row - 1
        batch.n_tokens = row
        return last_rows

    def _context(self, sequences: int, tokens: int, cached: int) -> Any:
        """Returns a context of this size that keeps `cached` tokens. Each size is made once."""
        api = self._api
        if (sequences, tokens) not in self._contexts:
            params = api.llama_context_default_params()
            params.n_ctx = tokens + self.SPARE_TOKENS
            params.n_batch = tokens + self.SPARE_TOKENS
            params.n_seq_max = sequences
            params.kv_unified = True
            params.n_threads = self._threads
            params.n_threads_batch = self._threads
            params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
            self._contexts[sequences, tokens] = api.llama_init_from_model(self._model, params)

        context = self._contexts[sequences, tokens]
        if cached:
            api.llama_memory_seq_rm(api.llama_get_memory(context), -1, cached, -1)
        else:  # a recurrent state can only be cleared
            api.llama_memory_clear(api.llama_get_memory(context), True)
        return context

    def _new_sampler(self, sampling: dict[str, float], seed: int) -> Any:
        api = self._api
        if sampling["temperature"]:
            stages = [
                api.llama_sampler_init_top_k(self.TOP_K),
                api.llama_sampler_init_penalties(
                    self._vocab_size, self.PENALISED_TOKENS, sampling["repetition_penalty"], 0, 0
                ),
                api.llama_sampler_init_temp(sampling["temperature"]),
                api.llama_sampler_init_top_p(sampling["top_p"], 1),
                api.llama_sampler_init_dist(seed),
            ]
        else:
            stages = [api.llama_sampler_init_greedy()]

        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        for stage in stages:
            api.llama_sampler_chain_add(chain, stage)
        return chain


class OpenVino:
    """OpenVINO GenAI's continuous batching."""

    def __init__(self, source: Path, cache: Path, threads: int, variant: str) -> None:
        import openvino_genai

        if variant == "int8":
            weights = "int8"
            kv_cache = "u8"
        else:
            weights = "fp16"
            kv_cache = variant.removesuffix(" cache")

        path = cache / f"openvino-{weights}"
        if not path.exists():
            with written_whole(path) as scratch:
                self._export(source, scratch, weights)

        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 1  # in GB
        scheduler.max_num_batched_tokens = 2048
        properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": kv_cache}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            path, scheduler, "CPU", properties
        )

    def run(self, job: Job) -> float:
        import numpy
        import openvino
        import openvino_genai

        sampling = {}
        if job.sampling["temperature"]:
            sampling = job.sampling | {"do_sample": True}
        configs = [
            openvino_genai.GenerationConfig(max_new_tokens=length, ignore_eos=True, **sampling)
            for length in job.lengths
        ]
        prompts = [openvino.Tensor(numpy.array([ids], dtype=numpy.int64)) for ids in job.prompts]

        started = time.perf_counter()
        results = self._pipeline.generate(prompts, configs)
        seconds = time.perf_counter() - started

        if [len(result.m_generation_ids[0]) for result in results] != job.lengths:
            raise RuntimeError("OpenVINO's outputs have the wrong lengths")
        return seconds

    @staticmethod
    def _export(source: Path, target: Path, weights: str) -> None:
        program = Path(sys.executable).with_name("optimum-cli")
        flags = ["--task", "text-generation-with-past", "--weight-format", weights]
        subprocess.check_call([program, "export", "openvino", "--model", source, *flags, target])


class Transformers:
    """transformers' `generate` for one request, and its continuous batching for several.

    Its continuous batching lacks the repetition penalty.
    """

    def __init__(self, source: Path, cache: Path, threads: int, dtype: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)

    def run(self, job: Job) -> float:
        from bench.peers.transformers_batching import continuous_batching, padded_batch

        batching = continuous_batching if len(job.prompts) > 1 else padded_batch
        started = time.perf_counter()
        batching(self._model, job.prompts, job.lengths, job.sampling)
        return time.perf_counter() - started


# Each takes the model's folder, a folder for converted copies, the threads and the variant.
PEERS: dict[str, Callable[[Path, Path, int, str], Peer]] = {
    "llama.cpp": LlamaCpp,
    "OpenVINO": OpenVino,
    "transformers": Transformers,
}


def main() -> None:
    name, variant, source, cache, threads = sys.argv[1:]

    # The libraries print too, so keep standard output for the replies and send theirs to the log.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    peer = PEERS[name](Path(source), Path(cache), int(threads), variant)
    for line in sys.stdin:
        seconds = peer.run(Job(**json.loads(line)))
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main()
