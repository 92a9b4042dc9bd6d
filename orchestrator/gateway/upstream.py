"""The providers behind a gateway. They are spoken to in plain HTTP, so that their replies pass through as they are."""

import asyncio
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
import orjson
from yarl import URL

from earmark.agents.errors import SetupError, Stopped
from earmark.orchestrator.providers.clients import check_url, is_vendor
from earmark.orchestrator.providers.failures import scrubbed
from earmark.orchestrator.providers.sdk import COUNT_TIMEOUT_S, NO_COUNT_ENDPOINT
from earmark.orchestrator.providers.streaming import BROKEN, lost
from earmark.orchestrator.providers.transport import Answer, Sink
from earmark.orchestrator.wire.api import MISSHAPEN
from earmark.orchestrator.wire.request import Request

VENDOR_URLS = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com"}
_ANTHROPIC_VERSION = "2023-06-01"
_RETURNED = re.compile(
    r"content-type|(x-)?request-id|retry-after(-ms)?|x-should-retry|openai-(version|processing-ms|model)"
    r"|(anthropic|x)-(ratelimit|priority)-.*",
    re.I,
)
"""Others may name the provider account, or set its cookies."""


class Fetched(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, vendor: str, url: str, key: str | None) -> None:
        self._session, self.key = session, key or ""
        self._base = url.rstrip("/").removesuffix("/v1")
        self.host = URL(url).host or ""
        self.can_count, self.is_gateway = True, False
        self._headers = {"content-type": "application/json"}
        if vendor == "anthropic":
            self._headers["anthropic-version"] = _ANTHROPIC_VERSION
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        self._urls: dict[str, URL] = {}

    async def open(self, path: str, headers: Mapping[str, str], body: bytes | None) -> aiohttp.ClientResponse:
        """`path` starts with /v1. Without a body it is a GET."""
        if body is None or (url := self._urls.get(path)) is None:
            url = URL(self._base + path)
            self._urls |= {} if body is None else {path: url}
        method = "GET" if body is None else "POST"
        return await self._session.request(
            method, url, data=body, headers=self._headers | dict(headers), allow_redirects=False
        )

    async def fetch(self, path: str, headers: Mapping[str, str], body: bytes | None = None) -> Fetched:
        try:
            async with await self.open(path, headers, body) as response:
                return await self.read(response)
        except BROKEN as error:
            raise lost(self.host, error) from None

    async def read(self, response: aiohttp.ClientResponse) -> Fetched:
        body = await response.read()
        return Fetched(response.status, self.returned(response), self.clean(body, is_error=response.status != 200))

    def returned(self, response: aiohttp.ClientResponse) -> dict[str, str]:
        return {
            name.lower(): value
            for name, value in response.headers.items()
            if _RETURNED.fullmatch(name) and not (self.key and self.key in value)
        }

    def clean(self, body: bytes, *, is_error: bool = False) -> bytes:
        """An error may quote part of the key, and not only the whole."""
        if is_error:
            return scrubbed(body.decode("latin-1"), [self.key] if self.key else []).encode("latin-1")
        return body.replace(self.key.encode(), b"[key]") if len(self.key) > 15 else body

    async def send(self, request: Request, limit: int, sink: Sink | None) -> Answer:
        raise NotImplementedError("A gateway sends each call through a Relay of its own.")

    async def count(self, request: Request) -> int | None:
        api = request.head.api
        try:
            async with asyncio.timeout(COUNT_TIMEOUT_S):
                fetched = await self.fetch(public_path(api.count_path), request.head.headers, request.count_body())
            self.can_count = fetched.status not in NO_COUNT_ENDPOINT
            tokens = orjson.loads(fetched.body)["input_tokens"]
        except (Stopped, TimeoutError, *MISSHAPEN):
            return None
        return tokens if type(tokens) is int and tokens > 0 else None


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
            if key or not is_vendor(URL(url).host or ""):
                self._settings[vendor] = url, key
        if not self._settings:
            raise SetupError("The gateway has no provider; set ANTHROPIC_API_KEY or OPENAI_API_KEY, or give it a URL.")
        self.served: dict[str, Upstream] = {}

    def start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.served = {vendor: Upstream(self._session, vendor, *given) for vendor, given in self._settings.items()}

    def transport(self, vendor: str, *names: str) -> Upstream:
        if vendor not in self.served:
            raise Stopped("provider_not_served", f"This gateway has no key or URL for {vendor}.")
        return self.served[vendor]

    async def close(self) -> None:
        await self._session.close()
