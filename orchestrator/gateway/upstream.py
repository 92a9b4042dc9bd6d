"""The providers behind a gateway. They are spoken to in plain HTTP, so that their replies pass through as they are."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

import aiohttp
import httpx2
from yarl import URL

from earmark.agents.errors import SetupError, Stopped
from earmark.orchestrator.gateway.link import Link, Response
from earmark.orchestrator.gateway.relay import Relay, UpstreamResponse, query_of
from earmark.orchestrator.providers.clients import check_url, is_vendor
from earmark.orchestrator.providers.failures import CallFailed, error_in, rejected, reported, scrubbed
from earmark.orchestrator.providers.sdk import COUNT_TIMEOUT_S, NO_COUNT_ENDPOINT
from earmark.orchestrator.providers.streaming import CONNECTION_ERRORS, encode_event, lost, read_stream
from earmark.orchestrator.providers.transport import ChunkSink, ModelResponse, StreamChunk
from earmark.orchestrator.runtime.attempt.hold import ABANDONED
from earmark.orchestrator.wire.api import SHAPE_ERRORS, Api, ErrorInReply
from earmark.orchestrator.wire.encoding import decode, repaired
from earmark.orchestrator.wire.request import Request

VENDOR_URLS = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com"}
_ANTHROPIC_VERSION = "2023-06-01"
_RETURNED = re.compile(
    r"content-type|(x-)?request-id|retry-after(-ms)?|x-should-retry|openai-(version|processing-ms|model)"
    r"|(anthropic|x)-(ratelimit|priority)-.*",
    re.I,
)
"""Others may name the provider account, or set its cookies."""
_NOWHERE = httpx2.Request("POST", "http://upstream")
_SHORTEST_SECRET = 12
"""A shorter key is a placeholder like `none`, which a reply may hold by chance."""


class Upstream:
    def __init__(self, pool: aiohttp.BaseConnector, vendor: str, url: str, key: str) -> None:
        self._secrets = [key] if len(key) >= _SHORTEST_SECRET else []
        self._link = Link(pool, URL(url.rstrip("/").removesuffix("/v1")))
        self.host = URL(url).host or ""
        self.can_count, self.is_gateway = True, False
        self._headers = {"content-type": "application/json"}
        if vendor == "anthropic":
            self._headers["anthropic-version"] = _ANTHROPIC_VERSION
        if key:
            self._headers["authorization"] = f"Bearer {key}"

    async def send(self, request: Request, limit: int, sink: ChunkSink | None) -> ModelResponse:
        assert isinstance(sink, Relay)
        if sink.client.transport is None:
            raise CallFailed(ABANDONED, "The client left before the call was sent.", billed=False)
        head, body = request.prefix, request.body(limit, stream=sink.wants_stream)
        path = public_path(head.api.path) + query_of(sink.client)
        try:
            async with self._link.open(path, self._headers | head.headers, body) as response:
                if sink.wants_stream and response.status == 200 and _is_stream(response):
                    return await self._pipe(response, head.api, sink)
                sink.fetched = status, headers, body = await self._read(response)
            if status == 200:
                sink.fetched = UpstreamResponse(status, headers, repaired(body.decode(errors="replace")).encode())
                return ModelResponse(decode(body))
        except CONNECTION_ERRORS as error:
            raise lost(self.host, error) from None
        except SHAPE_ERRORS:
            raise CallFailed("provider_error", f"{self.host} sent something that is not a {path} reply.") from None
        detail = None
        with suppress(ValueError):
            detail = decode(body)
        raise rejected(self.host, status, error_in(detail), headers, ())

    async def _pipe(self, response: Response, api: Api, relay: Relay) -> ModelResponse:
        await relay.begin(self._returned(response), self._clean)
        events = httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, stream=_Body(response), request=_NOWHERE
        )
        try:
            return await read_stream(events, api.assembler(), relay)
        except ErrorInReply as said:
            await relay.write(self._clean_error(encode_event(StreamChunk("", *said.event))))
            relay.said_error = True
            raise reported(f"{self.host} broke off its reply", said.error, self._secrets) from None

    async def fetch(self, path: str, headers: dict[str, str], body: bytes | None = None) -> UpstreamResponse:
        """For what is free. `path` starts with /v1, and without a body it is a GET."""
        try:
            async with (
                asyncio.timeout(COUNT_TIMEOUT_S),
                self._link.open(path, self._headers | headers, body) as response,
            ):
                return await self._read(response)
        except CONNECTION_ERRORS as error:
            raise lost(self.host, error) from None

    async def _read(self, response: Response) -> UpstreamResponse:
        clean = self._clean if response.status == 200 else self._clean_error
        return UpstreamResponse(response.status, self._returned(response), clean(await response.content.read()))

    def _returned(self, response: Response) -> dict[str, str]:
        return {
            name.lower(): value
            for name, value in response.headers.items()
            if _RETURNED.fullmatch(name) and not (self._secrets and self._secrets[0] in value)
        }

    def _clean(self, body: bytes) -> bytes:
        return body.replace(self._secrets[0].encode(), b"[key]") if self._secrets else body

    def _clean_error(self, body: bytes) -> bytes:
        """An error may quote part of the key, and not only the whole."""
        return scrubbed(body.decode("latin-1"), self._secrets).encode("latin-1")

    async def count(self, request: Request) -> int | None:
        api = request.prefix.api
        try:
            fetched = await self.fetch(public_path(api.count_path), request.prefix.headers, request.count_body())
            self.can_count = fetched.status not in NO_COUNT_ENDPOINT
            tokens = decode(fetched.body)["input_tokens"]
        except (Stopped, *SHAPE_ERRORS):
            return None
        return tokens if type(tokens) is int and tokens > 0 else None


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()


def _is_stream(response: Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


def public_path(path: str) -> str:
    """OpenAI's paths are written from a base URL that ends in /v1."""
    return path if path.startswith("/v1/") else f"/v1{path}"


class Upstreams:
    """A provider is served if it has a key, or a URL of its own that may need none."""

    def __init__(self, urls: Mapping[str, str | None], keys: Mapping[str, str]) -> None:
        self._settings = {}
        for vendor, default in VENDOR_URLS.items():
            url = check_url(urls.get(vendor) or default)
            key = (keys.get(vendor) or os.environ.get(f"{vendor.upper()}_API_KEY", "")).strip()
            if not (key.isascii() and key.isprintable()):
                raise SetupError(f"The key for {vendor} holds characters that no key has; copy it again.")
            if key or not is_vendor(URL(url).host or ""):
                self._settings[vendor] = url, key
        if not self._settings:
            raise SetupError("The gateway has no provider; set ANTHROPIC_API_KEY or OPENAI_API_KEY, or give it a URL.")
        self.served: dict[str, Upstream] = {}

    def start(self) -> None:
        self._pool = aiohttp.TCPConnector(limit=0)
        self.served = {vendor: Upstream(self._pool, vendor, *given) for vendor, given in self._settings.items()}

    def transport(self, vendor: str, *names: str) -> Upstream:
        if vendor not in self.served:
            raise Stopped("provider_not_served", f"This gateway has no key or URL for {vendor}.")
        return self.served[vendor]

    async def close(self) -> None:
        await self._pool.close()
