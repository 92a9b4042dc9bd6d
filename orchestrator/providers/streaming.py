"""Reading a stream of server-sent events to its end, and writing one out again."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import cast

import aiohttp
import httpx2
import orjson

from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.transport import Answer, Chunk, Sink
from earmark.orchestrator.wire.api import Assembler, ProviderSaid

BROKEN = (httpx2.HTTPError, httpx2.StreamError, aiohttp.ClientError, OSError)
"""What a failing connection raises."""
_LAST_EVENTS_S = 1
_MAX_EVENT_BYTES = 64 * 2**20


async def read_stream(response: httpx2.Response, assembler: Assembler, sink: Sink) -> Answer:
    source = cast(AsyncGenerator[httpx2.ServerSentEvent, None], aiter(httpx2.EventSource(response, _MAX_EVENT_BYTES)))
    tail = []
    async with aclosing(response), aclosing(source) as events:
        async for event in events:
            chunk = Chunk(_feed(assembler, event), event.event, event.data)
            if assembler.done:
                tail.append(chunk)
                break
            await sink(chunk)
        else:
            assembler.end()
        if not assembler.done:
            raise CallFailed("provider_error", "The stream ended before the reply did.")
        with suppress(*BROKEN):  # reading to the end lets the connection be reused
            async with asyncio.timeout(_LAST_EVENTS_S):
                tail += [Chunk("", event.event, event.data) async for event in events]
    return Answer(assembler.body(), tail)


def _feed(assembler: Assembler, event: httpx2.ServerSentEvent) -> str:
    if event.data == "[DONE]":
        assembler.end()
    elif event.data:
        try:
            return assembler.feed(orjson.loads(event.data))
        except ProviderSaid as said:
            said.event = event.event, event.data
            raise
    return ""


def framed(chunk: Chunk) -> bytes:
    name = "" if chunk.event == "message" else f"event: {chunk.event}\n"
    return "".join([name, "data: ", chunk.data.replace("\n", "\ndata: "), "\n\n"]).encode()


def last_frames(answer: Answer, *, wants_usage: bool) -> Iterator[bytes]:
    """Chat is always asked for its usage chunk, which a caller that didn't ask may not be able to read."""
    return (framed(chunk) for chunk in answer.tail if wants_usage or chunk.data == "[DONE]")


def lost(host: str, error: BaseException) -> CallFailed:
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    # The aiohttp transport reports a dropped connection as a ConnectTimeout, so its own error has the last word.
    if root := next((each for each in chain if isinstance(each, aiohttp.ClientError)), None):
        unsent = isinstance(root, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    else:
        unsent = any(isinstance(e, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout) for e in chain)
    if unsent:
        message = f"{host} could not be reached; check the base URL and the network."
        return CallFailed("provider_unreachable", message, billed=False)
    return CallFailed("provider_error", f"The connection to {host} was lost ({type(root or chain[-1]).__name__}).")
