"""Answers `/health` with 503 while the model loads, and keeps other connections waiting."""

import contextlib
import selectors
import socket
import threading
from collections.abc import Iterator

_MOST_HELD = 512  # further connections wait in the listener's backlog
_CHECK_SECONDS = 0.05
_READ_BYTES = 1 << 16
_BODY = b'{"error":{"message":"the model is loading","type":"server_error"}}'
_LOADING = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nretry-after: 1\r\nconnection: close\r\n\r\n" % len(_BODY)
)
_ANSWERS = {b"GET": _LOADING + _BODY, b"HEAD": _LOADING}


@contextlib.contextmanager
def answering_health(listener: socket.socket) -> Iterator[set[socket.socket]]:
    """Yields the connections that the server must take over. Nothing has been read from them."""
    held: set[socket.socket] = set()
    is_loaded = threading.Event()
    thread = threading.Thread(target=_answer, args=(listener, held, is_loaded), daemon=True)
    thread.start()
    try:
        yield held
    finally:
        is_loaded.set()
        thread.join()


def _answer(listener: socket.socket, held: set[socket.socket], is_loaded: threading.Event) -> None:
    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ, listener)
        while not is_loaded.is_set():
            for key, _ in selector.select(_CHECK_SECONDS):
                if key.data is not listener:
                    selector.unregister(key.data)
                    if _ends_here(key.data):
                        held.remove(key.data)
                        key.data.close()
                elif connection := _accept(listener, held):
                    held.add(connection)
                    selector.register(connection, selectors.EVENT_READ, connection)
                else:
                    is_loaded.wait(_CHECK_SECONDS)


def _accept(listener: socket.socket, held: set[socket.socket]) -> socket.socket | None:
    with contextlib.suppress(OSError):
        return listener.accept()[0] if len(held) < _MOST_HELD else None
    return None


def _ends_here(connection: socket.socket) -> bool:
    """Answers a call of `/health`. Returns whether there is nothing more to do for a client."""
    try:
        start = connection.recv(_READ_BYTES, socket.MSG_PEEK)
        method, _, rest = start.partition(b" ")
        if method not in _ANSWERS or not rest.startswith((b"/health ", b"/health?")):
            return not start
        connection.recv(_READ_BYTES)
        connection.sendall(_ANSWERS[method])
    except OSError:
        pass
    return True
