"""Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..engine.core import EngineCore
from ..engine.request import Request
from ..outputs import CompletionOutput

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]
_LABEL = ["model_name"]


class Metrics(Collector):
    def __init__(self, core: EngineCore, model: str) -> None:
        self._core, self._model, self.registry = core, model, CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"vllm:{name}_seconds", meaning, _LABEL, registry=self.registry, buckets=_SECONDS
            ).labels(model)

        self._queued = histogram("request_queue_time", "From arrival to the first step.")
        self._first = histogram("time_to_first_token", "From arrival to the first token.")
        self._gap = histogram("inter_token_latency", "Between a request's tokens.")
        self._whole = histogram("e2e_request_latency", "From arrival to the last token.")
        self._tokens = Counter(
            "vllm:generation_tokens", "Tokens generated.", _LABEL, registry=self.registry
        ).labels(model)
        self._ended = Counter(
            "vllm:request_success",
            "Replies ended.",
            [*_LABEL, "finished_reason"],
            registry=self.registry,
        )
        self.registry.register(self)

    def observe(self, request: Request, delta: CompletionOutput) -> None:
        now = self._core.clock()
        if request.heard_at is not None:
            self._gap.observe(now - request.heard_at)
        elif request.started_at is not None:
            self._queued.observe(request.started_at - request.arrived_at)
            self._first.observe(now - request.arrived_at)
        request.heard_at = now
        self._tokens.inc(len(delta.token_ids))
        if delta.finish_reason:
            self._whole.observe(now - request.arrived_at)
            self._ended.labels(self._model, delta.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        scheduler, stats, gauge, counter = (
            self._core.scheduler,
            self._core.stats(),
            GaugeMetricFamily,
            CounterMetricFamily,
        )
        in_use = 1 - stats["free_blocks"] / stats["total_blocks"]
        for kind, name, meaning, value in (
            (
                gauge,
                "num_requests_running",
                "Requests that hold KV blocks.",
                len(scheduler.running),
            ),
            (gauge, "num_requests_waiting", "Requests in the queue.", len(scheduler.waiting)),
            (
                gauge,
                "kv_cache_usage_perc",
                "The share of KV blocks that requests hold, from 0 to 1.",
                in_use,
            ),
            (
                counter,
                "prompt_tokens",
                "Prompt tokens of requests that started.",
                scheduler.num_prompt_tokens,
            ),
            (
                counter,
                "prefix_cache_queries",
                "Prompt tokens looked up in the cache.",
                scheduler.num_prompt_tokens,
            ),
            (
                counter,
                "prefix_cache_hits",
                "Prompt tokens found in the cache.",
                stats["cached_tokens"],
            ),
            (counter, "num_preemptions", "Preemptions.", stats["preemptions"]),
            (counter, "spec_decode_num_draft_tokens", "Tokens drafted.", stats["draft_tokens"]),
            (
                counter,
                "spec_decode_num_accepted_tokens",
                "Drafts accepted.",
                stats["accepted_tokens"],
            ),
        ):
            family = kind(f"vllm:{name}", meaning, labels=_LABEL)
            family.add_metric([self._model], value)
            yield family
        steps = counter(
            "microengine:steps", "Steps, by attention state.", labels=[*_LABEL, "state"]
        )
        for state, count in stats["steps"].items():
            steps.add_metric([self._model, state], count)
        yield steps
