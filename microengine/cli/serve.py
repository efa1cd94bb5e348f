"""`microengine serve`: runs the HTTP server until it is told to stop."""

import contextlib
import gc
import ipaddress
import logging
import signal
import socket
from typing import Any

from ..config import EngineConfig
from ..errors import InvalidInputError, one_line
from ..options import pick
from ..server.heap import limit_arenas
from ..server.loading import answering_health
from ..server.options import (
    ServeOptions,
    check_adapter_names,
    check_peers,
    find_control_folder,
    serving_defaults,
)

_log = logging.getLogger(__name__)

_BACKLOG = 4096
# A step holds a few objects for each stream, so at Python's (700, 10, 10) every step would start
# several collections. With these, a full one still comes after about as many new objects.
_GC_THRESHOLDS = (10_000, 2, 2)


def serve(values: dict[str, Any]) -> int:
    """Serve a model over the OpenAI HTTP API."""
    values = serving_defaults() | values
    options = ServeOptions(**pick(values, ServeOptions))
    config = EngineConfig(**pick(values, EngineConfig))
    served_name = options.served_model_name or config.model
    check_adapter_names(config.lora_modules or {}, served_name, "lora_modules")
    check_peers(options)
    limit_arenas()

    # The socket comes first, so that a busy port does not wait for the model.
    with listen(options) as listener:
        check_control(listener, options)
        _run_server(listener, config, options)
    return 0


def listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    address = (options.host, options.port)
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        message = f"cannot listen on {options.host}:{options.port}: {one_line(error)}"
        raise InvalidInputError(message, "port") from None

    # Connections inherit this. Without it, a small event can wait 40 ms for the acknowledgement
    # of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_open_to_others(listener: socket.socket, options: ServeOptions) -> bool:
    address, *_ = listener.getsockname()
    return options.api_key is None and not ipaddress.ip_address(address).is_loopback


def check_control(listener: socket.socket, options: ServeOptions) -> None:
    if options.control_folder is None:
        return
    find_control_folder(options.control_folder)
    if _is_open_to_others(listener, options):
        message = "anyone who can reach this address could use the control routes: set --api-key"
        raise InvalidInputError(message, "api_key")


def _run_server(listener: socket.socket, config: EngineConfig, options: ServeOptions) -> None:
    with contextlib.ExitStack() as stack:
        with answering_health(listener) as held:
            _log.info("starting: until the model has loaded, /health answers 503")
            # These take seconds to import, which `--help` should not wait for.
            from ..api.serving import ServingEngine
            from ..server.app import create_app
            from ..server.running import Server

            engine = stack.enter_context(contextlib.closing(ServingEngine(config)))
            app = create_app(engine, config.model, options)
        server = Server(app, engine, options, held)

        # uvicorn raises the signal again once it has drained, which would kill the process.
        signal.signal(signal.SIGTERM, server.handle_exit)
        # Or each full collection would walk all of torch and transformers while streams wait.
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)

        try:
            _announce(listener, options)
            server.run([listener])
        finally:
            gc.unfreeze()  # or cycles are never freed, and nanobind reports leaks at exit


def _announce(listener: socket.socket, options: ServeOptions) -> None:
    """Logs where the server listens, with a warning if it is open to others."""
    _, port, *_ = listener.getsockname()
    if _is_open_to_others(listener, options):
        _log.warning("anyone who can reach this address may use the server: set --api-key")

    host = options.host
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    _log.info("serving on http://%s:%d/v1", host, port)
