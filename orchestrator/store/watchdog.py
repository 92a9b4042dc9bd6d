"""Ending a wait on a socket whose other end is alive to TCP and yet never answers, as a stopped process is."""

import socket
import threading
import time
from contextlib import suppress

_CHECK_EVERY_S = 0.25


class Watchdog:
    """A `with` block that lasts longer than `limit_s` has the socket shut down under it."""

    def __init__(self, descriptor: int, limit_s: float) -> None:
        self.limit_s, self.has_fired = limit_s, False
        self._since: float | None = None
        self._closed = threading.Event()
        # A copy, because the driver may close its own descriptor, whose number would then be given to another file.
        copy = socket.socket(fileno=socket.dup(descriptor))
        threading.Thread(target=self._watch, args=(copy,), name="earmark-store-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._since = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while not self._closed.wait(_CHECK_EVERY_S):
                if (since := self._since) and time.monotonic() - since > self.limit_s:
                    self.has_fired = True
                    connection.shutdown(socket.SHUT_RDWR)
                    return
