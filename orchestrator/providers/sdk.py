"""Requests sent through an official SDK client, which brings the credentials, headers and connection pool."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from types import ModuleType
from typing import Any, cast

import aiohttp
import httpx2
import orjson

from earmark.orchestrator.providers.failures import CallFailed, rejected, reported
from earmark.orchestrator.providers.transport import Answer, Chunk, Sink
from earmark.orchestrator.wire.api import MISSHAPEN, Assembler, ProviderSaid
from earmark.orchestrator.wire.request import Head, Request

_COUNT_TIMEOUT_S = 30
_LAST_EVENTS_S = 1
_MAX_EVENT_BYTES = 64 * 2**20
_TIMEOUT = httpx2.Timeout(None, connect=10)
"""The attempt has its own deadline. Only connecting is timed here, since failing then proves that nothing was sent."""

Events = AsyncGenerator[httpx2.ServerSentEvent, None]


class SdkTransport:
    """Posts bodies that are already encoded: what is sent is exactly what was priced, and no history is reread."""

    def __init__(self, sdk: ModuleType, client: Any) -> None:
        self._sdk, self._client = sdk, client.with_options(max_retries=0)
        self.host: str = client.base_url.host
        self.can_count = True

    async def send(self, request: Request, limit: int, sink: Sink | None) -> Answer:
        head = request.head
        path = f"{head.api.path}?beta=true" if head.headers else head.api.path
        try:
            response = await self._post(path, head, request.body(limit, stream=bool(sink)), stream=bool(sink))
            if sink is None:
                return Answer(orjson.loads(response.content))
            source = httpx2.EventSource(response, _MAX_EVENT_BYTES)
            async with aclosing(response), aclosing(cast(Events, aiter(source))) as events:
                return await _read(events, head.api.assembler(), sink)
        except self._sdk.APIStatusError as error:
            body = error.body if isinstance(error.body, dict) else {"message": error.body}
            detail = body["error"] if isinstance(body.get("error"), dict) else body
            failure = rejected(self.host, error.status_code, detail, error.response.headers, self._keys)
        except ProviderSaid as said:
            failure = reported(f"{self.host} broke off its reply", said.error, self._keys)
        except (self._sdk.APIError, httpx2.HTTPError, httpx2.StreamError, aiohttp.ClientError, OSError) as error:
            failure = _lost(self.host, error)
        except MISSHAPEN:
            failure = CallFailed("provider_error", f"{self.host} sent something that is not a {head.api.path} reply.")
        raise failure  # outside the handler, so that it has no link to the SDK's error, whose request holds the key

    async def count(self, request: Request) -> int | None:
        head = request.head
        try:
            async with asyncio.timeout(_COUNT_TIMEOUT_S):
                response = await self._post(head.api.count_path, head, request.count_body(), stream=False)
            tokens = orjson.loads(response.content)["input_tokens"]
        except (self._sdk.APIError, httpx2.HTTPError, aiohttp.ClientError, OSError, *MISSHAPEN) as error:
            if getattr(error, "status_code", None) in (404, 405, 501):
                self.can_count = False
            return None
        return tokens if type(tokens) is int and tokens > 0 else None

    async def _post(self, path: str, head: Head, body: bytes, *, stream: bool) -> httpx2.Response:
        options = {"headers": head.headers, "timeout": _TIMEOUT, "follow_redirects": False}
        response: httpx2.Response = await self._client.post(
            path, cast_to=httpx2.Response, content=body, stream=stream, options=options
        )
        return response

    @property
    def _keys(self) -> list[str]:
        keys = (getattr(self._client, name, None) for name in ("api_key", "auth_token"))
        return [key for key in keys if isinstance(key, str) and len(key) > 5]


async def _read(events: Events, assembler: Assembler, sink: Sink) -> Answer:
    tail = []
    async for event in events:
        text = ""
        if event.data == "[DONE]":
            assembler.end()
        elif event.data:
            text = assembler.feed(orjson.loads(event.data))
        if assembler.done:
            tail.append(Chunk(text, event.event, event.data))
            break
        await sink(Chunk(text, event.event, event.data))
    else:
        assembler.end()
    if not assembler.done:
        raise CallFailed("provider_error", "The stream ended before the reply did.")
    with suppress(OSError, httpx2.HTTPError, aiohttp.ClientError):  # reading to the end lets the connection be reused
        async with asyncio.timeout(_LAST_EVENTS_S):
            tail += [Chunk("", event.event, event.data) async for event in events]
    return Answer(assembler.body(), tail)


def _lost(host: str, error: BaseException) -> CallFailed:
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
