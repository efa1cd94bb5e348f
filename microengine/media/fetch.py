"""Gets a medium's bytes from where a request says, if that is allowed."""

import base64
import binascii
import http.client
import reprlib
import time
import urllib.parse
import urllib.request
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError, one_line

MAX_BYTES = 64 << 20
_SECONDS = 30


def from_base64(text: str, field: str) -> bytes:
    text = "".join(text.split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidInputError(f"{field} is not valid base64", field) from None


class Fetcher(urllib.request.HTTPRedirectHandler):
    def __init__(self, domains: Collection[str], folder: str | None) -> None:
        self._domains = {domain.lower() for domain in domains}
        self._folder = None if folder is None else Path(folder).expanduser().resolve()

    def fetch(self, url: str, field: str) -> bytes:
        try:
            if url.startswith("data:"):
                head, _, content = url.partition(",")
                if not head.endswith(";base64"):
                    raise ValueError("a data: URL must be in base64")
                return from_base64(content, field)
            content_bytes = self._read_file(url) if url.startswith("file:") else self._download(url)
            if len(content_bytes) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            return content_bytes
        except InvalidInputError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InvalidInputError(
                f"cannot get {field} from {reprlib.repr(url)}: {one_line(error)}", field
            ) from None

    def redirect_request(
        self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> Any:
        self._check_host(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)

    def _check_host(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        if (
            parts.scheme not in ("http", "https")
            or "@" in parts.netloc
            or parts.hostname not in self._domains
        ):
            raise ValueError(
                f"{parts.hostname or 'it'} is not in allowed_media_domains; send a data: URL"
            )

    def _download(self, url: str) -> bytes:
        self._check_host(url)
        content, deadline = bytearray(), time.monotonic() + _SECONDS
        with urllib.request.build_opener(self).open(url, timeout=_SECONDS) as response:
            while len(content) <= MAX_BYTES and (chunk := response.read1(1 << 20)):
                content += chunk
                if time.monotonic() > deadline:
                    raise ValueError(f"it took more than {_SECONDS} seconds")
        return bytes(content)

    def _read_file(self, url: str) -> bytes:
        path = Path(urllib.request.url2pathname(urllib.parse.urlsplit(url).path)).resolve()
        if self._folder is None or not path.is_relative_to(self._folder) or not path.is_file():
            raise ValueError("it is not a file inside allowed_local_media_path")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
