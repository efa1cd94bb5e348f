"""Loads adapters and weights, and pauses the engine or puts it to sleep, over HTTP."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ...api.internals import Internals
from ...api.serving import ServingEngine
from ...errors import EngineStoppedError, EngineUnavailableError, InvalidInputError, one_line
from ..errors import UnknownModelError
from ..options import check_adapter_names
from ..transport import read_body
from ..wire import decode_body, error_response, json_response
from . import arguments
from .folder import ControlFolder

_MAX_BODY_BYTES = 32 * 1024

_Action = Callable[[Any], Awaitable[Response]]


def control_routes(engine: ServingEngine, served_name: str, folder: Path) -> list[Route]:
    actions = _Actions(engine.internals, served_name, ControlFolder(folder))
    table: list[tuple[str, str, type, _Action]] = [
        ("POST", "/v1/load_lora_adapter", arguments.LoadAdapter, actions.load_adapter),
        ("POST", "/v1/unload_lora_adapter", arguments.UnloadAdapter, actions.unload_adapter),
        ("POST", "/reload_weights", arguments.ReloadWeights, actions.reload_weights),
        ("POST", "/reset_prefix_cache", arguments.Nothing, actions.reset_prefix_cache),
        ("POST", "/pause", arguments.Pause, actions.pause),
        ("POST", "/resume", arguments.Nothing, actions.resume),
        ("GET", "/is_paused", arguments.Nothing, actions.is_paused),
        ("POST", "/sleep", arguments.SleepOptions, actions.sleep),
        ("POST", "/wake_up", arguments.WakeUp, actions.wake_up),
        ("GET", "/is_sleeping", arguments.Nothing, actions.is_sleeping),
    ]
    return [
        Route(path, functools.partial(_answer, engine, kind, action), methods=[method])
        for method, path, kind, action in table
    ]


async def _answer(engine: ServingEngine, kind: type, action: _Action, http: Request) -> Response:
    """Once begun, an action goes on even if its client leaves."""
    try:
        content = await read_body(http, _MAX_BODY_BYTES)
        body = decode_body(content or b"{}")
        return await action(arguments.read_arguments(http.query_params, body, kind))
    except Exception as error:
        if reason := engine.core.stop_reason:
            return error_response(EngineStoppedError(reason))
        return error_response(error)


class _Actions:
    """Each method does the work of one route."""

    def __init__(self, internals: Internals, served_name: str, folder: ControlFolder) -> None:
        self._adapters = internals.adapters
        self._control = internals.control
        self._on_thread = functools.partial(internals.threads.run, "control")
        self._served_name = served_name
        self._folder = folder
        self._names_lock = asyncio.Lock()  # or two loads could both find a name free

    async def load_adapter(self, given: arguments.LoadAdapter) -> Response:
        name = given.lora_name
        check_adapter_names([name], self._served_name, "lora_name")
        path = self._folder.adapter(given.lora_path)
        async with self._names_lock:
            if name in self._adapters.names and not given.load_inplace:
                message = f"the adapter {name!r} is already loaded: set load_inplace to replace it"
                raise InvalidInputError(message, "lora_name")
            await self._on_thread(functools.partial(self._adapters.load, name, path))
        return PlainTextResponse(f"Success: LoRA adapter {name!r} added successfully.")

    async def unload_adapter(self, given: arguments.UnloadAdapter) -> Response:
        name = given.lora_name
        async with self._names_lock:
            if name not in self._adapters.names:
                raise UnknownModelError(f"no adapter {name!r} is loaded", "lora_name")
            self._adapters.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter {name!r} removed successfully.")

    async def reload_weights(self, given: arguments.ReloadWeights) -> Response:
        def begin() -> Future[int]:
            return self._control.update_weights(self._folder.checkpoint(given.weights_path))

        version = await asyncio.wrap_future(await self._on_thread(begin))
        return json_response({"weights_version": version})

    async def reset_prefix_cache(self, _: arguments.Nothing) -> Response:
        await asyncio.wrap_future(self._control.reset_prefix_cache())
        return json_response({"success": True})

    async def pause(self, given: arguments.Pause) -> Response:
        paused = asyncio.wrap_future(self._control.pause(given.mode, clear_cache=given.clear_cache))
        await asyncio.wait([paused])
        if paused.cancelled():
            raise HTTPException(409, "the pause was cancelled by /resume")
        paused.result()
        return json_response({"status": "paused"})

    async def resume(self, _: arguments.Nothing) -> Response:
        await asyncio.wrap_future(self._control.resume())
        return json_response({"status": "resumed"})

    async def is_paused(self, _: arguments.Nothing) -> Response:
        return json_response({"is_paused": self._control.is_paused})

    async def sleep(self, given: arguments.SleepOptions) -> Response:
        await asyncio.wrap_future(self._control.sleep(given.level, abort=given.mode == "abort"))
        return await self.is_sleeping(arguments.Nothing())

    async def wake_up(self, given: arguments.WakeUp) -> Response:
        try:
            await asyncio.wrap_future(self._control.wake_up(given.tags))
        except torch.OutOfMemoryError as error:
            message = f"the device has no room for the engine to wake up: {one_line(error)}"
            raise EngineUnavailableError(message) from None
        return await self.is_sleeping(arguments.Nothing())

    async def is_sleeping(self, _: arguments.Nothing) -> Response:
        return json_response({"is_sleeping": self._control.is_sleeping})
