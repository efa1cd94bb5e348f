"""Sends requests that begin alike to one replica, whose prefix cache has their beginning."""

import hashlib

import msgspec
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

_PREFIX_BYTES = 256

# For the cache's sake, a replica may hold more requests than the idlest one: this share more, and
# this many on top.
_SLACK_SHARE = 0.25
_SLACK_REQUESTS = 8


class _PromptFields(msgspec.Struct):
    """The fields of a body that may hold its prompt, left as JSON text."""

    prompt: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()


def prefix_of(body: bytes) -> bytes:
    """Returns the first bytes of a body's prompt or messages.

    They are empty for a body that has neither. Refusing a bad body is left to the replica.
    """
    try:
        fields = msgspec.json.decode(body, type=_PromptFields)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return b""
    return bytes(memoryview(fields.prompt or fields.messages)[:_PREFIX_BYTES])


def favourite(prefix: bytes, loads: dict[str, int]) -> str:
    """Returns the name of the replica for a prefix, among those that are not too busy.

    It uses rendezvous hashing, so that a replica that comes or goes moves only its own prefixes.
    """
    max_load = min(loads.values()) * (1 + _SLACK_SHARE) + _SLACK_REQUESTS
    available = [name for name, load in loads.items() if load <= max_load]
    return max(available, key=lambda name: hashlib.blake2b(name.encode() + prefix).digest())


class PrefixRouter(RequestRouter):
    """A Ray Serve router that tries a prefix's favourite replica first, and then any."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]

        # Without this, Ray would spin while all the replicas are full.
        pending_request.routing_context.should_backoff = True
        if not candidate_replicas:
            return [candidate_replicas]

        prefix, *_ = pending_request.args  # the arguments of the replica's `respond`
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if isinstance(prefix, str):  # a replica's name; if that one has gone, another says so
            return [[replicas[prefix]]] if prefix in replicas else [candidate_replicas]
        if not prefix:
            return [candidate_replicas]

        loads = {name: self._known_load(replica) for name, replica in replicas.items()}
        first_choice = replicas[favourite(prefix, loads)]
        return [[first_choice], candidate_replicas]

    def _known_load(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
