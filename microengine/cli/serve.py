"""`microengine serve`."""

import contextlib
import gc
import ipaddress
import logging
import signal
import socket
from typing import Any

from ..config import EngineConfig, pick
from ..errors import InvalidInputError, one_line
from ..server.options import ServeOptions, serving_defaults

_log = logging.getLogger(__name__)


def _listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=4096)
    except (OSError, TypeError) as error:
        raise InvalidInputError(
            f"cannot listen on {options.host}:{options.port}: {one_line(error)}", "port"
        ) from None
    # Connections inherit this. Without it a small event can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(values: dict[str, Any]) -> int:
    """Serve a model over the OpenAI HTTP API."""
    values = serving_defaults() | values
    options, config = (
        ServeOptions(**pick(values, ServeOptions)),
        EngineConfig(**pick(values, EngineConfig)),
    )
    with _listen(options) as listener:  # first, so that a busy port does not wait for the model
        import uvicorn

        from ..engine.core import EngineCore
        from ..engine.thread import Driver
        from ..server.app import create_app

        with contextlib.closing(Driver(EngineCore(config))) as driver:
            host = f"[{options.host}]" if ":" in options.host else options.host
            address, port = listener.getsockname()[:2]
            if options.api_key is None and not ipaddress.ip_address(address).is_loopback:
                _log.warning("anyone who can reach this address may use the server: set --api-key")
            app, patience = create_app(driver, config.model, options), options.shutdown_timeout
            server = uvicorn.Server(
                uvicorn.Config(
                    app,
                    loop="asyncio",
                    log_level="warning",
                    lifespan="off",
                    timeout_graceful_shutdown=patience,
                )
            )
            # uvicorn raises the signal again once it has drained, which would otherwise kill the process.
            signal.signal(signal.SIGTERM, server.handle_exit)
            gc.freeze()  # or each full collection would walk all of torch and transformers while streams wait
            _log.info("serving on http://%s:%d/v1", host, port)
            server.run([listener])
    return 0
