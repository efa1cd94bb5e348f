"""An engine as the two ends of a transfer see it. Its coroutines run on the server's event loop."""

import asyncio
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from microengine_kernels import cuda

from ..engine.request import Request
from ..engine.serving import ServingEngine
from ..errors import InvalidInputError
from ..scheduler import sequence
from ..scheduler.snapshots import SnapshotPool
from ..updates.orders import CopyIn, CopyOut, HashWeights, Kind, Order
from .holds import Hold, Holds
from .messages import TransferError

# The most that one read asks for. A copy between steps waits for a step, so it takes more at once.
_PIECE_BYTES_BESIDE_STEPS = 8 << 20
_PIECE_BYTES_BETWEEN_STEPS = 128 << 20
_NUM_THREADS = 4
_UNIMPORTANT_CONFIG_KEYS = ("_name_or_path", "transformers_version")

T = TypeVar("T")


class WeightsId(NamedTuple):
    version: int  # how often this engine's weights have been updated
    digest: str


class Site:
    def __init__(self, engine: ServingEngine) -> None:
        self._core, self.control = engine.transfer_site()
        self.scheduler = self._core.scheduler
        self.pool = self.scheduler.pool
        model = self.control.model
        if model.inventory is None:
            message = "kv_role needs a native model, and this one runs on transformers' modules"
            raise InvalidInputError(message, "kv_role")
        if not self.pool.caching:
            raise InvalidInputError("kv_role needs prefix caching, which is off", "kv_role")

        self.holds = Holds(self.pool)
        # Ranks exchange bytes only between steps, and a card's copies would queue behind a step.
        is_alone = model.collectives.shard.size == 1
        self._copies_beside_steps = is_alone and model.backend.device.type == "cpu"
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "microengine-kv")
        self._setting = self._describe_setting()
        self._weights = WeightsId(version=-1, digest="")
        self.control.between_steps(self._hash_weights)

    @property
    def cache_epoch(self) -> int:
        return self._core.gate.cache_epoch

    def post(self, work: Callable[[], object]) -> None:
        """Has `work` done between two steps, after all that was posted before it."""
        self._core.post(work)

    async def between_steps(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._core.post(work))

    async def on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(work))

    async def weights(self) -> WeightsId:
        if self._weights.version != self.control.weights_version:
            await self.between_steps(self._hash_weights)
        return self._weights

    def identity(self, request: Request, num_tokens: int, weights: WeightsId) -> dict[str, str]:
        """Returns all that the cache of a prompt's first tokens depends on, by name."""
        plain = prompt_of(request, num_tokens, cache_epoch=0)
        plain.lora_digest = b""
        return self._setting | {
            "weights": weights.digest,
            "adapter": request.lora_digest.hex(),
            "prompt": self.pool.keys(plain)[-1].hex(),
        }

    def place_bytes(self, kind: Kind) -> int:
        return self._core.upkeep.contents.place_bytes(kind)

    def places_in_a_piece(self, kind: Kind) -> int:
        beside = self._copies_beside_steps
        limit = _PIECE_BYTES_BESIDE_STEPS if beside else _PIECE_BYTES_BETWEEN_STEPS
        return max(1, limit // max(1, self.place_bytes(kind)))

    async def copy_out(self, hold: Hold, kind: Kind, indices: Sequence[int]) -> Tensor:
        content: Tensor = await self._copy(hold, CopyOut, kind, indices, tensors={})
        return content

    async def copy_in(self, hold: Hold, kind: Kind, indices: Sequence[int], data: Tensor) -> None:
        await self._copy(hold, CopyIn, kind, indices, tensors={"content": data})

    async def _copy(
        self,
        hold: Hold,
        order: type[CopyIn | CopyOut],
        kind: Kind,
        indices: Sequence[int],
        tensors: dict[str, Tensor],
    ) -> Any:
        first_place = 0
        if kind == "states" and isinstance(self.pool, SnapshotPool):
            first_place = self.pool.first_slot

        def copy(carry_out: Callable[[Order, dict[str, Tensor]], Any]) -> Any:
            with hold.lock:
                self._require_intact(hold)
                places = [first_place + hold.places[kind, index] for index in indices]
                result = carry_out(order(kind, places), tensors)
                self._require_intact(hold)  # the engine may have gone to sleep meanwhile
                return result

        if self._copies_beside_steps:
            return await self.on_thread(functools.partial(copy, self._core.upkeep.follow))
        return await self.between_steps(functools.partial(copy, self.control.carry_out))

    def _require_intact(self, hold: Hold) -> None:
        if not hold.places:
            raise TransferError("not_held", "the lease has ended")
        if hold.cache_epoch != self.cache_epoch:
            raise TransferError("not_held", "the cache was emptied")

    def _hash_weights(self) -> None:
        version = self.control.weights_version
        if self._weights.version != version and not self.control.refusal:
            self._weights = WeightsId(version, self.control.carry_out(HashWeights()))

    def _describe_setting(self) -> dict[str, str]:
        """Returns what decides a cache's bits, apart from the weights and the request."""
        model = self.control.model
        config = self._core.checkpoint.text_config.to_dict()
        for key in _UNIMPORTANT_CONFIG_KEYS:
            config.pop(key, None)
        device = model.backend.device
        card = cuda.card_name(device) if device.type == "cuda" else device.type
        kinds: list[Kind] = ["blocks", "windows", "states"]
        setting = {
            "version": metadata.version("microengine"),
            "config": config,
            "dtype": model.precision,
            "kernels": [model.backend.name, model.backend.exact, card],
            "tensor_parallel_size": model.collectives.shard.size,
            "block_size": self.pool.block_size,
            "cache layout": [self.place_bytes(kind) for kind in kinds],
        }
        return {name: _digest(value) for name, value in setting.items()}


def prompt_of(request: Request, num_tokens: int, cache_epoch: int) -> sequence.Sequence:
    """Returns a sequence that stands for the start of a request's prompt in the prefix cache."""
    tokens = request.token_ids[:num_tokens]
    prompt = sequence.Sequence(
        tokens, num_tokens, cache_salt=request.cache_salt, media=request.media
    )
    prompt.lora_digest = request.lora_digest
    prompt.cache_epoch = cache_epoch
    return prompt


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
