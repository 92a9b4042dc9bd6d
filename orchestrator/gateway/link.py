"""HTTP to one provider, on aiohttp's connection pool and parser.

A `ClientSession` would spend more on each request than pricing it does, on redirects, cookies and retries that a
gateway must not have.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDictProxy
from yarl import URL

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)
"""The attempt has its own deadline. Only connecting is timed here, since failing then proves that nothing was sent."""


class Response(NamedTuple):
    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader


class Link:
    def __init__(self, pool: aiohttp.BaseConnector, base: URL) -> None:
        self._pool, self._prefix = pool, base.raw_path.rstrip("/")
        self._origin = aiohttp.ClientRequest("POST", base, loop=asyncio.get_running_loop())
        self._fixed = (
            f"HTTP/1.1\r\nhost: {base.host_port_subcomponent}\r\nuser-agent: gateway\r\naccept-encoding: gzip\r\n"
        )

    @asynccontextmanager
    async def open(self, path: str, headers: Mapping[str, str], body: bytes | None) -> AsyncIterator[Response]:
        """A POST, or without a body a GET. `path` must be percent-encoded, and `headers` printable ASCII."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        method, length = ("GET", "") if body is None else ("POST", f"content-length: {len(body)}\r\n")
        head = f"{method} {self._prefix}{path} {self._fixed}{lines}{length}\r\n".encode()
        try:
            connection = await self._pool.connect(self._origin, [], _TIMEOUT)
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError from error
        try:
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None or transport.is_closing():
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True)
            transport.writelines((head, body or b""))
            message, content = await protocol.read()
            while message.code < 200:
                message, content = await protocol.read()
            yield Response(message.code, message.headers, content)
            if content.at_eof() and not transport.get_write_buffer_size():
                connection.release()
        except (HttpProcessingError, aiohttp.EofStream) as error:
            raise aiohttp.ClientPayloadError from error
        finally:
            connection.close()
