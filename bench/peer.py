"""Runs one peer for compare.py, in the peers' environment: a JSON job a line in, its seconds out."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Job = dict[str, Any]  # prompts, the output length of each, and sampling


def converted(target: Path, convert: Callable[[Path], object]) -> Path:
    """Converts once, and never leaves half a file under the final name."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            convert(Path(scratch) / target.name)
            (Path(scratch) / target.name).rename(target)
    return target


class LlamaCpp:
    def __init__(self, source: Path, cache: Path, threads: int, weights: str) -> None:
        import llama_cpp

        from to_gguf import write_gguf

        self._api, self._threads = llama_cpp, threads
        path = converted(cache / f"{weights}.gguf", lambda to: write_gguf(source, to, weights))
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self._model)
        )
        self._contexts: dict[tuple[int, int], Any] = {}

    def _context(self, sequences: int, tokens: int) -> Any:
        if (sequences, tokens) not in self._contexts:
            params = self._api.llama_context_default_params()
            params.n_ctx = params.n_batch = tokens + 256
            params.n_seq_max, params.kv_unified = sequences, True
            params.n_threads = params.n_threads_batch = self._threads
            params.flash_attn_type = self._api.LLAMA_FLASH_ATTN_TYPE_ENABLED
            self._contexts[sequences, tokens] = self._api.llama_init_from_model(self._model, params)
        context = self._contexts[sequences, tokens]
        self._api.llama_memory_clear(self._api.llama_get_memory(context), False)
        return context

    def _sampler(self, sampling: dict[str, float], seed: int) -> Any:
        api = self._api
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        stages = [api.llama_sampler_init_greedy()]
        if sampling["temperature"]:
            stages = [
                api.llama_sampler_init_top_k(
                    40
                ),  # in its favour: the stages after are slow over a whole vocabulary
                api.llama_sampler_init_penalties(
                    self._vocab_size, 64, sampling["repetition_penalty"], 0, 0
                ),
                api.llama_sampler_init_temp(sampling["temperature"]),
                api.llama_sampler_init_top_p(sampling["top_p"], 1),
                api.llama_sampler_init_dist(seed),
            ]
        for stage in stages:
            api.llama_sampler_chain_add(chain, stage)
        return chain

    def run(self, job: Job) -> float:
        api, prompts, remaining = self._api, job["prompts"], list(job["lengths"])
        context = self._context(len(prompts), sum(map(len, prompts)) + sum(remaining))
        samplers = [self._sampler(job["sampling"], seed) for seed in range(len(prompts))]
        batch = api.llama_batch_init(sum(map(len, prompts)), 0, 1)
        pending, positions = dict(enumerate(prompts)), [0] * len(prompts)
        started = time.perf_counter()
        while pending:
            row, last_rows = 0, {}
            for seq, tokens in pending.items():
                for token in tokens:
                    batch.token[row], batch.pos[row], batch.logits[row] = (
                        token,
                        positions[seq],
                        False,
                    )
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, seq
                    positions[seq] += 1
                    row += 1
                batch.logits[row - 1], last_rows[seq] = True, row - 1
            batch.n_tokens = row
            if api.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            for seq, last_row in last_rows.items():
                pending[seq] = [api.llama_sampler_sample(samplers[seq], context, last_row)]
                remaining[seq] -= 1
                if not remaining[seq]:
                    del pending[seq]
                    api.llama_memory_seq_rm(api.llama_get_memory(context), seq, -1, -1)
        seconds = time.perf_counter() - started
        api.llama_batch_free(batch)
        for sampler in samplers:
            api.llama_sampler_free(sampler)
        return seconds


class OpenVino:
    def __init__(self, source: Path, cache: Path, threads: int, variant: str) -> None:
        import openvino_genai

        weights, kv_cache = (
            ("int8", "u8") if variant == "int8" else ("fp16", variant.removesuffix(" cache"))
        )
        export = [
            str(Path(sys.executable).with_name("optimum-cli")),
            "export",
            "openvino",
            "--model",
            str(source),
        ]
        export += ["--task", "text-generation-with-past", "--weight-format", weights]
        path = converted(
            cache / f"openvino-{weights}", lambda to: subprocess.run([*export, str(to)], check=True)
        )
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 2048
        properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": kv_cache}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            path, scheduler, "CPU", properties
        )

    def run(self, job: Job) -> float:
        import numpy
        import openvino
        import openvino_genai

        sampling = job["sampling"] | {"do_sample": True} if job["sampling"]["temperature"] else {}
        configs = [
            openvino_genai.GenerationConfig(max_new_tokens=n, ignore_eos=True, **sampling)
            for n in job["lengths"]
        ]
        prompts = [
            openvino.Tensor(numpy.array([prompt], dtype=numpy.int64)) for prompt in job["prompts"]
        ]
        started = time.perf_counter()
        results = self._pipeline.generate(prompts, configs)
        seconds = time.perf_counter() - started
        if [len(result.m_generation_ids[0]) for result in results] != job["lengths"]:
            raise RuntimeError("OpenVINO's outputs have the wrong lengths")
        return seconds


class Transformers:
    """`generate` for one request, and continuous batching, which lacks the repetition penalty, for several."""

    def __init__(self, source: Path, cache: Path, threads: int, dtype: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)

    def run(self, job: Job) -> float:
        import transformers_batching

        several = len(job["prompts"]) > 1
        way = (
            transformers_batching.continuous_batching
            if several
            else transformers_batching.padded_batch
        )
        started = time.perf_counter()
        way(self._model, job["prompts"], job["lengths"], job["sampling"])
        return time.perf_counter() - started


def main() -> None:
    name, variant, source, cache, threads = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    kinds: dict[str, Any] = {
        "llama.cpp": LlamaCpp,
        "OpenVINO": OpenVino,
        "transformers": Transformers,
    }
    peer = kinds[name](Path(source), Path(cache), int(threads), variant)
    for line in sys.stdin:
        print(peer.run(json.loads(line)), file=replies, flush=True)


if __name__ == "__main__":
    main()
