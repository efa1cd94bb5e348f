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

from ..config import checked
from ..engine.serving import ServingEngine
from ..transfer import messages
from ..transfer.consumer import Consumer
from ..transfer.peers import HttpPeers, Peers
from ..transfer.producer import Producer
from ..transfer.roles import Roles
from ..transfer.site import Site
from .options import ServeOptions
from .transport import read_body
from .wire import decode_body, error_response, json_response

_MAX_BODY_BYTES = 1 << 20


class Cluster(NamedTuple):
    """A server's name among others, and its way to reach them, if these are not HTTP's."""

    engine_id: str
    peers: Peers | None


def take_roles(engine: ServingEngine, options: ServeOptions, cluster: Cluster | None) -> Roles:
    if options.kv_role is None:
        return Roles()
    engine_id, peers = cluster or Cluster(uuid.uuid4().hex, peers=None)
    peers = peers or HttpPeers(options.peer_urls, options.api_key, options.kv_timeout)
    site = Site(engine)
    producer = consumer = None
    if options.kv_role != "kv_consumer":
        producer = Producer(site, engine_id, options.kv_lease_seconds)
    if options.kv_role != "kv_producer":
        consumer = Consumer(site, peers, options.kv_timeout, room_seconds=options.kv_lease_seconds)
    return Roles(producer, consumer)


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
    def __init__(self, roles: Roles, model_name: str) -> None:
        self._roles = roles
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        producer, consumer = self._roles
        labels = ["model_name"]
        if producer:
            leases = GaugeMetricFamily("microengine:kv_leases", "Prompts held.", labels=labels)
            leases.add_metric([self._model_name], producer.num_leases)
            yield leases
        if consumer is None:
            return

        tally = consumer.tally
        for name, meaning, value in [
            ("kv_transfers", "Prompts whose cache was pulled.", tally.num_transfers),
            ("kv_transfer_seconds", "The time that those took.", tally.seconds),
            ("kv_transfer_bytes", "Bytes of cache pulled.", tally.num_bytes),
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
            fallbacks.add_metric([self._model_name, reason], tally.fallbacks[reason])
        yield fallbacks
