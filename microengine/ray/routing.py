"""Sends requests that begin alike to one replica, whose prefix cache has their beginning."""

import hashlib

import msgspec
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

_PREFIX_BYTES = 256
_SLACK, _SLACK_SHARE = (
    8,
    0.25,
)  # how many more requests than the idlest a replica may hold, for the cache's sake


class _Beginning(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()


def prefix_of(body: bytes) -> bytes:
    """Empty for a body with no prompt. Refusing a bad one is left to the replica."""
    try:
        beginning = msgspec.json.decode(body, type=_Beginning)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return b""
    return bytes(memoryview(beginning.prompt or beginning.messages)[:_PREFIX_BYTES])


def favourite(prefix: bytes, loads: dict[str, int]) -> str:
    """Rendezvous hashing, so that a replica that comes or goes moves only its own prefixes."""
    most = min(loads.values()) * (1 + _SLACK_SHARE) + _SLACK
    able = (name for name, load in loads.items() if load <= most)
    return max(able, key=lambda name: hashlib.blake2b(name.encode() + prefix).digest())


class PrefixRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = (
                True  # or Ray would spin while all are full
            )
        if not (pending_request and candidate_replicas and (prefix := pending_request.args[0])):
            return [candidate_replicas]
        named = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {
            name: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for name, replica in named.items()
        }
        return [[named[favourite(prefix, loads)]], candidate_replicas]
