"""The client's end of one call."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

from earmark.agents._errors import Stopped
from earmark.orchestrator._providers.streaming import encode_event
from earmark.orchestrator._providers.transport import StreamChunk
from earmark.orchestrator._runtime.attempt.hold import ABANDONED

_BUFFERED_BYTES = 2**16


class UpstreamResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Relay:
    """The sink of every call, streamed or not, since the client is given the provider's own bytes."""

    def __init__(
        self, client: web.BaseRequest, wants_stream: bool, idle_s: float, figures: Callable[[], dict[str, str]]
    ) -> None:
        self.client, self.wants_stream, self._idle_s, self._figures = client, wants_stream, idle_s, figures
        self.fetched: UpstreamResponse | None = None
        """The provider's whole answer, if it was not a stream."""
        self.stream: web.StreamResponse | None = None
        self.said_error = False
        """The provider's own error event has been passed on."""
        self._clean: Callable[[bytes], bytes] = bytes

    async def begin(self, headers: dict[str, str], clean: Callable[[bytes], bytes]) -> None:
        """Start a stream, all of which is to go through `clean`."""
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        self.stream, self._clean = web.StreamResponse(headers=headers | self._figures() | unbuffered), clean
        with suppress(ConnectionError):  # the first write then fails too
            await self.stream.prepare(self.client)

    async def __call__(self, chunk: StreamChunk) -> None:
        await self.write(encode_event(chunk))

    async def write(self, data: bytes) -> None:
        """A slow client slows the provider down, so nothing piles up here."""
        transport = self.client.transport
        if self.stream is not None and transport is not None:
            data = self._clean(data)
            with suppress(ConnectionError, TimeoutError):
                if transport.get_write_buffer_size() + len(data) < _BUFFERED_BYTES:
                    return await self.stream.write(data)
                async with asyncio.timeout(self._idle_s):
                    return await self.stream.write(data)
            transport.abort()
        raise Stopped(ABANDONED, "The client stopped reading.")


def query_of(client: web.BaseRequest) -> str:
    """The only query that a POST takes with it."""
    return "?beta=true" if client.query_string == "beta=true" else ""
