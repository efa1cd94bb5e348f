"""Gets a medium's bytes from where a request says, if that is allowed."""

import base64
import reprlib
import time
import urllib.parse
import urllib.request
from collections.abc import Collection
from pathlib import Path

import httpx2

from ..errors import InvalidInputError, one_line
from .stopping import Check, never_stop

_MIB = 1 << 20
MAX_BYTES = 64 * _MIB
_TIMEOUT_SECONDS = 30
_MOST_REDIRECTS = 10
_UNCOMPRESSED = {"Accept-Encoding": "identity"}  # so that the limit counts what is decoded


def from_base64(text: str, field: str) -> bytes:
    """Decodes base64, which may hold whitespace and lack its padding. Errors name `field`."""
    compact = "".join(text.split())
    padding = "=" * (-len(compact) % 4)
    try:
        return base64.b64decode(compact + padding, validate=True)
    except ValueError:
        raise InvalidInputError(f"{field} is not valid base64", field) from None


class Fetcher:
    """Reads `data:` URLs, files inside `folder`, and HTTP URLs whose host is one of `domains`."""

    def __init__(self, domains: Collection[str], folder: str | None) -> None:
        self._domains = {domain.lower() for domain in domains}
        self._folder: Path | None = None
        if folder is not None:
            self._folder = Path(folder).expanduser().resolve()

    def fetch(self, url: str, field: str, check: Check = never_stop) -> bytes:
        """Returns the URL's content, or raises an InvalidInputError that names `field`."""
        try:
            if url.startswith("data:"):
                return _read_data_url(url, field)
            if url.startswith("file:"):
                return self._read_file(url)
            return self._download(url, check)
        except InvalidInputError:
            raise
        except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            message = f"cannot get {field} from {reprlib.repr(url)}: {one_line(error)}"
            raise InvalidInputError(message, field) from None

    def _read_file(self, url: str) -> bytes:
        url_path = urllib.parse.urlsplit(url).path
        path = Path(urllib.request.url2pathname(url_path)).resolve()
        if self._folder is None or not path.is_relative_to(self._folder) or not path.is_file():
            raise ValueError("it is not a file inside allowed_local_media_path")

        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        _check_size(len(content))
        return content

    def _download(self, url: str, check: Check) -> bytes:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        self._check_host(url)

        def check_progress(num_bytes: int) -> None:
            check()
            _check_size(num_bytes)
            if time.monotonic() > deadline:
                raise ValueError(f"it took more than {_TIMEOUT_SECONDS} seconds")

        # Redirects are followed here, so that each host is checked and no body of theirs is read.
        with httpx2.Client(timeout=_TIMEOUT_SECONDS, headers=_UNCOMPRESSED) as client:
            for _ in range(_MOST_REDIRECTS):
                with client.stream("GET", url) as response:
                    if response.next_request:
                        url = str(response.next_request.url)
                        self._check_host(url)
                        check_progress(0)
                        continue
                    if not response.is_success:
                        raise ValueError(f"HTTP Error {response.status_code}")
                    content = bytearray()
                    for chunk in response.iter_raw():
                        content += chunk
                        check_progress(len(content))
                    return bytes(content)
        raise ValueError("it redirects too often")

    def _check_host(self, url: str) -> None:
        parts = httpx2.URL(url)  # as the client will read it
        is_http = parts.scheme in ("http", "https")
        if not is_http or parts.userinfo or parts.host not in self._domains:
            host = parts.host or "it"
            raise ValueError(f"{host} is not in allowed_media_domains; send a data: URL")


def _read_data_url(url: str, field: str) -> bytes:
    header, _, content = url.partition(",")
    if not header.endswith(";base64"):
        raise ValueError("a data: URL must be in base64")
    return from_base64(content, field)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // _MIB} MiB")
