"""TCP keep-alive. A model may think for minutes without sending a byte, and routers drop a silent connection."""

import socket
from contextlib import suppress

from aiohttp import AddrInfoType

_PROBE_S = 60
_TIMERS = ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
"""macOS has the second in place of the first."""

SOCKET_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), _PROBE_S) for name in _TIMERS if hasattr(socket, name)),
]


def kept_alive_socket(address: AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in SOCKET_OPTIONS:
        with suppress(OSError):  # some sandboxes name an option and don't support it
            made.setsockopt(*option)
    return made
