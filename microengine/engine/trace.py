"""Writes a timeline of steps and requests in the Trace Event format, which Perfetto opens."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Container
from typing import Any

import msgspec

from ..errors import InvalidInputError
from ..scheduler.plan import Plan
from .request import Request

_log = logging.getLogger(__name__)


class Trace:
    """The format lets the closing bracket be missing, so the file of an engine that was killed opens too."""

    def __init__(self, path: str, clock: Callable[[], float]) -> None:
        try:
            self._file = open(path, "wb")  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"cannot write the trace to {path!r}: {error}", "trace"
            ) from None
        self._clock, self._origin = clock, clock()
        self._stages: dict[Request, str] = {}
        self._running: set[Request] = set()
        self._write(
            b"["
            + msgspec.json.encode(
                {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "engine"}}
            )
        )

    def arrive(self, request: Request) -> None:
        now = self._clock()
        self._life(
            request, "b", f"request {request.rank[1]}", now, prompt_tokens=request.prompt_length
        )
        self._enter(request, "waiting", now)

    def plan(self, plan: Plan[Request], waiting: Container[Request], time: float) -> None:
        for span in plan:
            self._enter(span.sequence, "decode" if span.decoding else "prefill", time)
        for request in self._running - {span.sequence for span in plan}:
            if request in waiting:
                self._enter(request, "preempted", time)

    def step(self, plan: Plan[Request], state: str, phases: list[tuple[str, float]]) -> None:
        """`phases` has each phase's name and start, and last the step's end."""
        drafts = sum(len(span.drafts) for span in plan)
        counts = {
            "requests": len(plan),
            "tokens": sum(span.end - span.start for span in plan),
            "drafts": drafts,
        }
        self._slice(state, phases[0][1], phases[-1][1], counts)
        for (name, start), (_, end) in itertools.pairwise(phases):
            self._slice(name, start, end, {})
        self._write(b"", flush=True)

    def finish(self, request: Request) -> None:
        if request not in self._stages:  # aborted before it was submitted
            return
        now, counts = (
            self._clock(),
            {"cached_tokens": request.num_cached, "output_tokens": len(request.sampling.output)},
        )
        self._running.discard(request)
        self._life(request, "e", self._stages.pop(request), now)
        self._life(request, "e", f"request {request.rank[1]}", now, **counts)

    def close(self) -> None:
        self._write(b"\n]\n", flush=True)
        self._file.close()

    def _enter(self, request: Request, stage: str, time: float) -> None:
        if stage != (before := self._stages.get(request)):
            if before:
                self._life(request, "e", before, time)
            self._life(request, "b", stage, time)
            self._stages[request] = stage
            (self._running.add if stage in ("prefill", "decode") else self._running.discard)(
                request
            )

    def _life(self, request: Request, phase: str, name: str, time: float, **details: int) -> None:
        self._event(
            ph=phase,
            name=name,
            cat="request",
            id=request.rank[1],
            ts=self._microseconds(time),
            args=details,
        )

    def _microseconds(self, time: float) -> int:
        return round((time - self._origin) * 1e6)

    def _slice(self, name: str, start: float, end: float, details: dict[str, int]) -> None:
        begin = self._microseconds(start)
        self._event(ph="X", name=name, ts=begin, dur=self._microseconds(end) - begin, args=details)

    def _event(self, **fields: Any) -> None:
        self._write(b",\n" + msgspec.json.encode({"pid": 0, "tid": 0} | fields))

    def _write(self, data: bytes, flush: bool = False) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(data)
            if flush:
                self._file.flush()
        except OSError as error:  # a full disk must not fail requests
            _log.warning("the trace stops here: %s", error)
            with contextlib.suppress(OSError):
                self._file.close()
