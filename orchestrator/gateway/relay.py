"""One call, carried from a client to its provider and back."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
import httpx2
import orjson
from aiohttp import web

from earmark.agents.errors import Stopped
from earmark.orchestrator.gateway.upstream import Fetched, Upstream, public_path
from earmark.orchestrator.providers.failures import CallFailed, error_in, rejected, reported
from earmark.orchestrator.providers.streaming import BROKEN, framed, lost, read_stream
from earmark.orchestrator.providers.transport import Answer, Chunk, Sink
from earmark.orchestrator.runtime.charge import ABANDONED
from earmark.orchestrator.wire.api import MISSHAPEN, ProviderSaid
from earmark.orchestrator.wire.request import Request

_NOWHERE = httpx2.Request("POST", "http://upstream")
_BUFFERED_BYTES = 2**16


class Relay:
    def __init__(
        self, upstream: Upstream, client: web.BaseRequest, idle_s: float, figures: Callable[[], dict[str, str]]
    ) -> None:
        self._upstream, self._client, self._idle_s, self._figures = upstream, client, idle_s, figures
        self.fetched: Fetched | None = None
        """The provider's whole answer, if it was not a stream."""
        self.stream: web.StreamResponse | None = None
        self.said_error = False
        """The provider's own error event has been passed on."""

    async def send(self, request: Request, limit: int, sink: Sink | None) -> Answer:
        upstream, head = self._upstream, request.head
        if self._client.transport is None:
            raise CallFailed(ABANDONED, "The client left before the call was sent.", billed=False)
        path = public_path(head.api.path) + "?beta=true" * (self._client.query_string == "beta=true")
        try:
            async with await upstream.open(path, head.headers, request.body(limit, stream=bool(sink))) as response:
                if sink and response.status == 200 and response.content_type == "text/event-stream":
                    return await self._pipe(response, request)
                self.fetched = status, headers, body = await upstream.read(response)
            if status == 200:
                return Answer(orjson.loads(body))
        except BROKEN as error:
            raise lost(upstream.host, error) from None
        except MISSHAPEN:
            raise CallFailed("provider_error", f"{upstream.host} sent something that is not a {path} reply.") from None
        detail = None
        with suppress(orjson.JSONDecodeError):
            detail = orjson.loads(body)
        raise rejected(upstream.host, status, error_in(detail), headers, ())

    async def _pipe(self, response: aiohttp.ClientResponse, request: Request) -> Answer:
        headers = self._upstream.returned(response) | self._figures()
        self.stream = web.StreamResponse(headers=headers | {"cache-control": "no-cache", "x-accel-buffering": "no"})
        with suppress(ConnectionError):  # the first write then fails too
            await self.stream.prepare(self._client)
        events = httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, stream=_Body(response), request=_NOWHERE
        )
        try:
            return await read_stream(events, request.head.api.assembler(), self)
        except ProviderSaid as said:
            await self.write(self._upstream.clean(framed(Chunk("", *said.event)), is_error=True))
            self.said_error = True
            raise reported(f"{self._upstream.host} broke off its reply", said.error, [self._upstream.key]) from None

    async def __call__(self, chunk: Chunk) -> None:
        await self.write(framed(chunk))

    async def write(self, data: bytes) -> None:
        """A slow client slows the provider down, so nothing piles up here."""
        transport = self._client.transport
        if self.stream is not None and transport is not None:
            data = self._upstream.clean(data)
            with suppress(ConnectionError, TimeoutError):
                if transport.get_write_buffer_size() + len(data) < _BUFFERED_BYTES:
                    return await self.stream.write(data)
                async with asyncio.timeout(self._idle_s):
                    return await self.stream.write(data)
            transport.abort()
        raise Stopped(ABANDONED, "The client stopped reading.")


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()
