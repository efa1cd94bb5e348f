"""Prometheus metrics, under vLLM's names where it has one."""

import bisect
import itertools
import math
import time
from collections.abc import Iterator
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..api.serving import ServingEngine
from ..core.request import Request
from ..outputs import CompletionOutput

_BUCKET_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]
_LABELS = ["model_name"]


class Metrics(Collector):
    """The server's metrics.

    Latencies are recorded as the deltas arrive. The rest is read from the engine on each scrape.
    """

    def __init__(self, engine: ServingEngine, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._engine = engine
        self._model_name = model_name

        self._queue_time = self._histogram("request_queue_time", "From arrival to the first step.")
        self._first_token_time = self._histogram(
            "time_to_first_token", "From arrival to the first token."
        )
        self._total_time = self._histogram("e2e_request_latency", "From arrival to the last token.")

        self._finished = Counter(
            "vllm:request_success",
            "Replies ended.",
            [*_LABELS, "finished_reason"],
            registry=self.registry,
        )

        # These change with every token, and prometheus_client's locks would cost more than the
        # token does. Only the event loop uses them.
        self._generated_tokens = 0
        self._gap_counts = [0] * (len(_BUCKET_SECONDS) + 1)  # the last is of those beyond them all
        self._gap_seconds = 0.0
        self._created_at = time.time()
        self.registry.register(self)

    def observe(
        self, request: Request, delta: CompletionOutput, made_at: float, previous_at: float | None
    ) -> None:
        """Records a delta. `previous_at` is when its request's last one was made."""
        if previous_at is not None:
            gap = made_at - previous_at
            self._gap_counts[bisect.bisect_left(_BUCKET_SECONDS, gap)] += 1
            self._gap_seconds += gap
        elif request.started_at is not None:
            self._queue_time.observe(request.started_at - request.arrived_at)
            self._first_token_time.observe(made_at - request.arrived_at)

        self._generated_tokens += len(delta.token_ids)
        if delta.finish_reason:
            self._total_time.observe(made_at - request.arrived_at)
            reason = "stop" if delta.finish_reason == "tool_calls" else delta.finish_reason
            self._finished.labels(self._model_name, reason).inc()

    def collect(self) -> Iterator[Metric]:
        """Yields the figures that are kept outside prometheus_client."""
        yield self._token_gaps()
        generated = CounterMetricFamily(
            "vllm:generation_tokens", "Tokens generated.", labels=_LABELS
        )
        generated.add_metric([self._model_name], self._generated_tokens, self._created_at)
        yield generated

        scheduler = self._engine.core.scheduler
        stats = self._engine.stats()

        running = len(scheduler.running)
        waiting = len(scheduler.waiting) + len(scheduler.blocked)
        yield self._gauge("num_requests_running", "Requests that hold KV blocks.", running)
        yield self._gauge("num_requests_waiting", "Requests in the queue.", waiting)
        yield self._gauge(
            "kv_cache_usage_perc",
            "The share of KV blocks that requests hold, from 0 to 1.",
            1 - stats["free_blocks"] / stats["total_blocks"],
        )

        prompted = scheduler.num_prompt_tokens
        cached = stats["cached_tokens"]
        yield self._count("prompt_tokens", "Prompt tokens of requests that started.", prompted)
        yield self._count("prefix_cache_queries", "Prompt tokens looked up in the cache.", prompted)
        yield self._count("prefix_cache_hits", "Prompt tokens found in the cache.", cached)
        yield self._count("num_preemptions", "Preemptions.", stats["preemptions"])

        accepted = stats["accepted_tokens"]
        yield self._count("spec_decode_num_draft_tokens", "Tokens drafted.", stats["draft_tokens"])
        yield self._count("spec_decode_num_accepted_tokens", "Drafts accepted.", accepted)

        for name, value in stats.get("disk_cache", {}).items():
            meaning = f"The disk cache's {name.replace('_', ' ')}."
            disk = CounterMetricFamily(f"microengine:disk_cache_{name}", meaning, labels=_LABELS)
            disk.add_metric([self._model_name], cast(float, value))
            yield disk

        steps = CounterMetricFamily(
            "microengine:steps", "Steps, by attention state.", labels=[*_LABELS, "state"]
        )
        for state, count in stats["steps"].items():
            steps.add_metric([self._model_name, state], count)
        yield steps

    def _token_gaps(self) -> Metric:
        name = "vllm:inter_token_latency_seconds"
        bounds = map(floatToGoString, [*_BUCKET_SECONDS, math.inf])
        buckets = list(zip(bounds, itertools.accumulate(self._gap_counts), strict=True))
        family = HistogramMetricFamily(name, "Between a request's tokens.", labels=_LABELS)
        family.add_metric([self._model_name], buckets, self._gap_seconds)
        family.add_sample(f"{name}_created", {"model_name": self._model_name}, self._created_at)
        return family

    def _histogram(self, name: str, meaning: str) -> Histogram:
        histogram = Histogram(
            f"vllm:{name}_seconds",
            meaning,
            _LABELS,
            registry=self.registry,
            buckets=_BUCKET_SECONDS,
        )
        return histogram.labels(self._model_name)

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=_LABELS)
        family.add_metric([self._model_name], value)
        return family

    def _count(self, name: str, meaning: str, value: int) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", meaning, labels=_LABELS)
        family.add_metric([self._model_name], value)
        return family
