"""`microengine serve`."""

import contextlib
import logging
import socket
from typing import Annotated, Any

from msgspec import Meta

from ..config import EngineConfig
from ..errors import InvalidInputError, one_line
from ..options import Options
from .flags import pick

_log = logging.getLogger(__name__)

_DEFAULT_STEP_MS = 250


class ServeOptions(Options, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1, description="the address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="the port to listen on; 0 takes a free one")] = 8000


def _listen(options: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, TypeError) as error:
        raise InvalidInputError(f"cannot listen on {options.host}:{options.port}: {one_line(error)}", "port") from None
    # Connections inherit this. Without it a small event can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(values: dict[str, Any]) -> int:
    """Serve a model over the OpenAI HTTP API."""
    values = {"max_step_ms": _DEFAULT_STEP_MS} | values
    options, config = ServeOptions(**pick(values, ServeOptions)), EngineConfig(**pick(values, EngineConfig))
    with _listen(options) as listener:  # first, so that a busy port does not wait for the model
        import uvicorn

        from ..core import EngineCore
        from ..driver import Driver
        from ..server.app import create_app

        with contextlib.closing(Driver(EngineCore(config))) as driver:
            host = f"[{options.host}]" if ":" in options.host else options.host
            _log.info("serving on http://%s:%d/v1", host, listener.getsockname()[1])
            settings = uvicorn.Config(create_app(driver, config.model), log_level="warning", lifespan="off")
            uvicorn.Server(settings).run([listener])
    return 0
