"""What a training loop does to an engine: it pauses it, lends its memory and gives it weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from ..config import checked
from ..errors import InvalidInputError
from ..models.model import Model
from ..updates.config import require_same_config
from ..updates.given import NewWeights, read_given
from ..updates.orders import TAGS, AddLora, Order, Rewrite, Sleep, Tag, Wake
from ..updates.upkeep import Upkeep
from ..updates.weights import refuse
from .core import EngineCore

# What becomes of the replies in progress: they fail, they end first, or they stand still.
PauseMode = Literal["abort", "wait", "keep"]

ABORTED = "the reply was aborted, because the engine was paused or put to sleep"
_ASLEEP = "the engine is asleep: wake it up first"
_DROPPED = "sleep at level 2 dropped the weights"

T = TypeVar("T")


class Control:
    """Each public method blocks until it is done, and any thread may call it."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._gate = core.gate
        self._put_off: list[Callable[[], None]] = []  # until the engine is awake
        self.weights_version = 0  # how often they have been updated

    @property
    def model(self) -> Model:
        self._require_running()
        return self._core.worker.model

    @property
    def is_paused(self) -> bool:
        return self._gate.paused

    @property
    def is_sleeping(self) -> bool:
        return bool(self._upkeep.loans)

    @property
    def refusal(self) -> str | None:
        """Why the engine takes no requests for now, if that is so."""
        return self._gate.refusal

    def update_weights(self, weights: NewWeights) -> None:
        given = read_given(weights)
        if given.folder and self._core.inputs.media:
            refuse("the media encoders cannot take new weights: give the decoder's tensors alone")
        self._upkeep.weights.require_writable()
        if given.folder:
            require_same_config(self._core.checkpoint, given.folder)
        tensors = self._upkeep.weights.checked(given.tensors, whole=given.folder is not None)
        self._core.between_steps(functools.partial(self._rewrite, tensors), after_replies=True)

    def reset_prefix_cache(self) -> None:
        self._core.between_steps(self._empty_cache)

    def pause(self, mode: PauseMode) -> None:
        """New requests wait until `resume`."""

        def pause() -> None:
            if mode == "abort":
                self._core.fail_replies(ABORTED)
            self._gate.paused = True

        self._core.between_steps(pause, after_replies=mode == "wait")

    def resume(self) -> None:
        def resume() -> None:
            self._gate.paused = False

        self._core.between_steps(resume)

    def sleep(self, level: int, *, abort: bool = False) -> None:
        drops_weights = checked("level", level, Literal[1, 2]) == 2
        if drops_weights:
            self._upkeep.weights.require_writable()

        def sleep() -> None:
            if abort:
                self._core.fail_replies(ABORTED)
            self._empty_cache()
            self.carry_out(Sleep(drops_weights))

        self._core.between_steps(sleep, after_replies=not abort)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        wanted = TAGS if tags is None else checked("tags", tags, tuple[Tag, ...])
        self._core.between_steps(functools.partial(self._wake, wanted))

    def between_steps(self, work: Callable[[], T]) -> T:
        return self._core.between_steps(work)

    def when_awake(self, work: Callable[[], None]) -> None:
        """Has `work` done between steps, as soon as the engine is awake. It never blocks."""
        self._core.post(lambda: self._put_off.append(work) if self.is_sleeping else work())

    def require_awake(self) -> None:
        if self.is_sleeping:
            raise InvalidInputError(_ASLEEP)

    def carry_out(self, order: Order, tensors: Mapping[str, Tensor] | None = None) -> Any:
        """Has every rank carry out an order. It is for a chore to call."""
        try:
            return self._upkeep.lead(order, tensors)
        except BaseException as error:
            # These change nothing if they find no room, and can be tried again.
            is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
            can_retry = is_full and isinstance(order, Wake | AddLora)
            if not can_retry or self.model.collectives.shard.size > 1:
                self._core.break_down(error)
            raise
        finally:
            self._gate.refusal = _refusal(self._core.upkeep)

    @property
    def _upkeep(self) -> Upkeep:
        self._require_running()
        return self._core.upkeep

    def _require_running(self) -> None:
        if reason := self._core.stop_reason:
            raise RuntimeError(reason)

    def _rewrite(self, tensors: Mapping[str, Tensor]) -> None:
        self._wake(["weights"])
        self._empty_cache()
        self.weights_version += 1
        dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in tensors.items()}
        self.carry_out(Rewrite(dtypes), tensors)

    def _empty_cache(self) -> None:
        """A new epoch also puts out of reach the blocks that replies in progress will publish."""
        self._gate.cache_epoch += 1
        self._core.scheduler.pool.forget_unused()

    def _wake(self, wanted: Sequence[Tag]) -> None:
        if tags := tuple(tag for tag in self._upkeep.loans if tag in wanted):
            self.carry_out(Wake(tags))
        while self._put_off and not self.is_sleeping:
            self._put_off.pop()()


def is_temporary(error: str) -> bool:
    """Returns whether a request failed only because the engine was paused or put to sleep."""
    return error.startswith((ABORTED, _ASLEEP, _DROPPED))


def _refusal(upkeep: Upkeep) -> str | None:
    if upkeep.loans:
        return _ASLEEP
    if upkeep.dropped:
        name = min(upkeep.dropped.values())
        return f"{_DROPPED}, and no update has yet given {name}"
    return None
