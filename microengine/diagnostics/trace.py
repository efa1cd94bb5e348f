"""Writes a timeline of steps and requests in the Trace Event format, which Perfetto opens."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import msgspec

from ..core.batch import AttentionState
from ..core.request import Request
from ..core.scheduler.plan import Plan
from ..errors import InvalidInputError

_log = logging.getLogger(__name__)

# The format's codes for kinds of event.
_METADATA = "M"
_SLICE = "X"
_BEGIN = "b"
_END = "e"


class _Phase(NamedTuple):
    name: str
    start: int  # microseconds


class Trace:
    """Writes the events to a file.

    The format lets the closing bracket be missing, so the file of a killed engine opens too.
    """

    def __init__(self, path: str, clock: Callable[[], float]) -> None:
        try:
            self._file = open(path, "wb")  # noqa: SIM115 - it stays open until `close`
        except (OSError, ValueError) as error:
            message = f"cannot write the trace to {path!r}: {error}"
            raise InvalidInputError(message, "trace") from None
        self._clock = clock
        self._origin = clock()
        self._phases: list[_Phase] = []
        self._plan: Plan[Request] = ()  # of the present step
        self._arrivals = itertools.count()
        self._numbers: dict[Request, int] = {}  # in the order of arrival
        self._stages: dict[Request, str] = {}
        self._running: set[Request] = set()
        title = {"ph": _METADATA, "pid": 0, "name": "process_name", "args": {"name": "engine"}}
        self._write(b"[" + msgspec.json.encode(title))

    def arrive(self, request: Request) -> None:
        self._numbers[request] = next(self._arrivals)
        title = self._title(request)
        self._request_event(request, _BEGIN, title, prompt_tokens=request.prompt_length)
        self._enter(request, "waiting")

    def begin_step(self) -> None:
        self._phases = [_Phase("plan", self._now())]

    def plan(self, plan: Plan[Request], waiting: Container[Request]) -> None:
        self._plan = plan
        for span in plan:
            self._enter(span.sequence, "decode" if span.decoding else "prefill")
            self._running.add(span.sequence)
        for request in [request for request in self._running if request in waiting]:
            self._enter(request, "preempted")
            self._running.remove(request)

    def begin_phase(self, name: str) -> None:
        self._phases.append(_Phase(name, self._now()))

    def end_step(self) -> None:
        plan, self._plan = self._plan, ()
        if not plan:
            return
        end = _Phase("end", self._now())
        self._slice(
            AttentionState.of(plan).name,
            self._phases[0].start,
            end.start,
            requests=len(plan),
            tokens=sum(span.end - span.start for span in plan),
            drafts=sum(len(span.drafts) for span in plan),
        )
        for phase, following in itertools.pairwise([*self._phases, end]):
            self._slice(phase.name, phase.start, following.start)
        self._write(b"", flush=True)

    def finish(self, request: Request) -> None:
        if request not in self._stages:  # it was aborted before it was submitted
            return
        self._running.discard(request)
        self._request_event(request, _END, self._stages.pop(request))
        self._request_event(
            request,
            _END,
            self._title(request),
            cached_tokens=request.num_cached,
            output_tokens=len(request.sampling.output),
        )
        del self._numbers[request]

    def close(self) -> None:
        self._write(b"\n]\n", flush=True)
        self._file.close()

    def _title(self, request: Request) -> str:
        return f"request {self._numbers[request]}"

    def _now(self) -> int:
        return round((self._clock() - self._origin) * 1e6)

    def _enter(self, request: Request, stage: str) -> None:
        before = self._stages.get(request)
        if stage == before:
            return
        if before:
            self._request_event(request, _END, before)
        self._request_event(request, _BEGIN, stage)
        self._stages[request] = stage

    def _request_event(self, request: Request, kind: str, name: str, **details: int) -> None:
        number = self._numbers[request]
        self._event(ph=kind, name=name, cat="request", id=number, ts=self._now(), args=details)

    def _slice(self, name: str, start: int, end: int, **details: int) -> None:
        self._event(ph=_SLICE, name=name, ts=start, dur=end - start, args=details)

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
