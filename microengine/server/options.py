"""The server's own options."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..errors import InvalidInputError
from ..options import Options

API_KEY_VARIABLE = "MICROENGINE_API_KEY"

_PEER_URL = re.compile(
    r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:(?P<port>\d{1,5}))?(/[\w.~/-]*)?", re.ASCII
)
_LAST_PORT = 65535

_Text = Annotated[str, Meta(min_length=1)]


class ServeOptions(Options, frozen=True, kw_only=True):
    """Each option is a flag of `microengine serve`, a TOML key and an argument on Ray Serve."""

    host: Annotated[str, Meta(min_length=1, description="the address to listen on")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535, description="the port to listen on; 0 takes a free one")
    ] = 8000
    served_model_name: Annotated[
        _Text | None, Meta(description="the name that clients use (default: MODEL)")
    ] = None
    api_key: Annotated[
        _Text | None, Meta(description=f"the key that clients must send, or ${API_KEY_VARIABLE}")
    ] = None
    allowed_origins: Annotated[
        tuple[_Text, ...], Meta(description="an origin that browsers may call from, or *")
    ] = ()
    control_folder: Annotated[
        _Text | None,
        Meta(description="turn on the routes that pause and load weights, only from this folder"),
    ] = None
    enable_log_requests: Annotated[
        bool, Meta(description="also log the start of each body, which holds users' text")
    ] = False
    max_queued_requests: Annotated[
        int, Meta(ge=1, description="the most requests held, running or waiting")
    ] = 4096
    max_body_bytes: Annotated[int, Meta(ge=1, description="the largest request body")] = 16 << 20
    max_request_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="the memory that one call may take (default: 1/64 of the machine's)"),
    ] = None
    stall_timeout: Annotated[
        float, Meta(gt=0, description="seconds in one step after which /health fails")
    ] = 120
    shutdown_timeout: Annotated[
        int, Meta(ge=0, description="seconds that SIGTERM waits for open requests")
    ] = 300
    kv_role: Annotated[
        Literal["kv_producer", "kv_consumer", "kv_both"] | None,
        Meta(description="prefill for other servers, decode from their caches, or both"),
    ] = None
    kv_peers: Annotated[
        tuple[_Text, ...], Meta(description="URL[,URL]: the only producers that a consumer calls")
    ] = ()
    kv_lease_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="how long a producer holds a prompt for a consumer")
    ] = 30
    kv_timeout: Annotated[
        float, Meta(gt=0, le=3600, description="seconds that a consumer waits for each piece")
    ] = 5

    @property
    def peer_urls(self) -> list[str]:
        return [url.strip() for listed in self.kv_peers for url in listed.split(",") if url.strip()]


def check_peers(options: ServeOptions) -> None:
    """Refuses a consumer without peers, what is not a peer's URL, and options without effect."""
    is_consumer = options.kv_role in ("kv_consumer", "kv_both")
    if is_consumer and not options.peer_urls:
        raise InvalidInputError(f"kv_role={options.kv_role} needs kv_peers", "kv_peers")
    defaults = ServeOptions()
    for name in ("kv_peers", "kv_timeout"):
        if getattr(options, name) not in (getattr(defaults, name), []) and not is_consumer:
            raise InvalidInputError(f"{name} needs kv_role=kv_consumer or kv_both", name)
    if options.kv_lease_seconds != defaults.kv_lease_seconds and not options.kv_role:
        raise InvalidInputError("kv_lease_seconds needs kv_role", "kv_lease_seconds")
    for url in options.peer_urls:
        match = _PEER_URL.fullmatch(url)
        if not match or int(match["port"] or 0) > _LAST_PORT:
            message = f"kv_peers has {url!r}, which is not like http://HOST:PORT"
            raise InvalidInputError(message, "kv_peers")
        if url.rstrip("/").endswith("/v1"):
            raise InvalidInputError(f"kv_peers has {url!r}: leave out the /v1", "kv_peers")


def check_adapter_names(names: Collection[str], served_name: str, param: str) -> None:
    """Refuses an adapter that a call's `model` could not tell from the served model."""
    if served_name in names:
        message = f"{served_name!r} is the served model's name, so an adapter needs another"
        raise InvalidInputError(message, param)


def find_control_folder(given: str) -> Path:
    path = os.path.expanduser(given)
    if not os.path.isdir(path):
        raise InvalidInputError(f"control_folder {given} is not a folder", "control_folder")
    return Path(path)


def serving_defaults() -> dict[str, Any]:
    """Returns the defaults that hold only when serving, for options of the engine's or these."""
    return {"max_step_ms": 250, "api_key": os.environ.get(API_KEY_VARIABLE)}
