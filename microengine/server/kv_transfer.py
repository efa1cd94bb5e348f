"""Gives a server its roles in moving caches, with a producer's routes and the metrics of both."""

import functools
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..api.internals import Internals
from ..kv_transfer import messages
from ..kv_transfer.connector import RemoteConnector
from ..kv_transfer.consumer import Consumer
from ..kv_transfer.local_cache import LocalCache
from ..kv_transfer.peers import HttpPeers, Peers
from ..kv_transfer.producer import Producer
from ..options import checked
from .options import ServeOptions
from .transport import read_body
from .wire import decode_body, error_response, json_response

_MAX_BODY_BYTES = 1 << 20


class Cluster(NamedTuple):
    """A server's name among others, and its way to reach them, if these are not HTTP's."""

    engine_id: str
    peers: Peers | None


def connect(
    internals: Internals, options: ServeOptions, cluster: Cluster | None
) -> RemoteConnector:
    """Gives the engine a connector, if the server has a role."""
    if options.kv_role is None:
        return RemoteConnector()
    engine_id, peers = cluster or Cluster(uuid.uuid4().hex, peers=None)
    peers = peers or HttpPeers(options.peer_urls, options.api_key)
    cache = LocalCache(internals.control, internals.threads, "kv_role")
    producer = consumer = None
    if options.kv_role != "kv_consumer":
        producer = Producer(cache, engine_id, options.kv_lease_seconds)
    if options.kv_role != "kv_producer":
        consumer = Consumer(cache, peers, options.kv_timeout, room_seconds=options.kv_lease_seconds)
    connector = RemoteConnector(producer, consumer)
    internals.core.connect(connector)
    return connector


def producer_routes(producer: Producer) -> list[Route]:
    """A handle travels in the body, which keeps it out of logs."""

    async def engine_id(_: Request) -> Response:
        return json_response({"engine_id": producer.engine_id})

    async def read(body: object) -> Response:
        content = await producer.read(checked("body", body, messages.Read))
        return Response(content, media_type="application/octet-stream")

    async def release(body: object) -> Response:
        producer.release(checked("body", body, messages.Release).handle)
        return Response()

    return [
        Route(messages.ENGINE_ROUTE, engine_id),
        Route(messages.READ_ROUTE, functools.partial(_answer, read), methods=["POST"]),
        Route(messages.RELEASE_ROUTE, functools.partial(_answer, release), methods=["POST"]),
    ]


async def _answer(action: Callable[[object], Awaitable[Response]], http: Request) -> Response:
    try:
        return await action(decode_body(await read_body(http, _MAX_BODY_BYTES)))
    except messages.TransferError as error:
        status = 409 if error.reason == "mismatch" else 404
        return error_response(HTTPException(status, str(error)))
    except Exception as error:
        return error_response(error)


class TransferMetrics(Collector):
    def __init__(self, connector: RemoteConnector, model_name: str) -> None:
        self._connector = connector
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        producer, consumer = self._connector
        labels = ["model_name"]
        if producer:
            leases = GaugeMetricFamily("microengine:kv_leases", "Prompts held.", labels=labels)
            leases.add_metric([self._model_name], producer.num_leases)
            yield leases
        if consumer is None:
            return

        stats = consumer.stats
        for name, meaning, value in [
            ("kv_transfers", "Prompts whose cache was pulled.", stats.num_transfers),
            ("kv_transfer_seconds", "The time that those took.", stats.seconds),
            ("kv_transfer_bytes", "Bytes of cache pulled.", stats.num_bytes),
        ]:
            counter = CounterMetricFamily(f"microengine:{name}", meaning, labels=labels)
            counter.add_metric([self._model_name], value)
            yield counter

        fallbacks = CounterMetricFamily(
            "microengine:kv_transfer_fallbacks",
            "Prompts computed here because their transfer failed.",
            labels=[*labels, "reason"],
        )
        for reason in get_args(messages.Reason):
            fallbacks.add_metric([self._model_name, reason], stats.fallbacks[reason])
        yield fallbacks
