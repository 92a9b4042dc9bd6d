"""SDK clients: the application's own, or ones made from the usual environment variables."""

import importlib
import os
from collections.abc import Awaitable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from earmark.agents.errors import SetupError
from earmark.orchestrator.providers.names import split_name
from earmark.orchestrator.wire import APIS

if TYPE_CHECKING:
    from earmark.orchestrator.providers.sdk import SdkTransport

NO_KEY = "no-key-needed"
CLIENT_CLASSES = {"anthropic": "AsyncAnthropic", "openai": "AsyncOpenAI"}


def is_vendor(host: str) -> bool:
    return f".{host}".endswith((".api.anthropic.com", ".api.openai.com"))


def check_url(url: str) -> str:
    parts = urlsplit(url := url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise SetupError("A base URL must start with http:// or https://, like http://127.0.0.1:8080/v1.")
    return url


class Clients:
    """Each SDK is imported when it is first needed. Only clients that were made here are closed here."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in APIS:
                split_name(name)
        self._given = given
        self._transports: dict[str, SdkTransport] = {}
        self._made: list[Any] = []

    def transport(self, vendor: str, *names: str) -> "SdkTransport":
        from earmark.orchestrator.providers.sdk import SdkTransport

        name = next((name for name in names if name in self._given), vendor)
        if name not in self._transports:
            sdk = importlib.import_module(vendor)
            client = self._given.get(name)
            if client is None or isinstance(client, str):
                client = self._make(sdk, client)
            elif not isinstance(client, getattr(sdk, CLIENT_CLASSES[vendor])):
                raise SetupError(
                    f"The client for {name} must be an {CLIENT_CLASSES[vendor]} or a base URL, "
                    f"not {type(client).__name__}."
                )
            elif getattr(client, "middleware", None):
                raise SetupError(
                    f"The client for {name} has middleware, which could change or repeat a request after it was "
                    "priced; pass client.with_options(middleware=[])."
                )
            self._transports[name] = SdkTransport(sdk, client)
        return self._transports[name]

    def _make(self, sdk: ModuleType, base_url: str | None) -> Any:
        prefix = sdk.__name__.upper()
        base_url = base_url or os.environ.get(f"{prefix}_BASE_URL") or None
        key = os.environ.get(f"{prefix}_API_KEY", "").strip() or None
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError(f"{prefix}_API_KEY holds characters that no key has; copy it again.")
        if base_url:
            host = urlsplit(base_url := check_url(base_url)).hostname or ""
            if not key and not is_vendor(host) and not os.environ.get(f"{prefix}_AUTH_TOKEN"):
                key = NO_KEY
        missing = SetupError(f"There is no API key for {sdk.__name__}; set {prefix}_API_KEY, or pass your own client.")
        if not key and sdk.__name__ == "openai":
            raise missing
        make = getattr(sdk, CLIENT_CLASSES[sdk.__name__])
        self._made.append(client := make(api_key=key, base_url=base_url, http_client=sdk.DefaultAioHttpClient()))
        if not (key or client.auth_token or client.credentials):
            raise missing
        return client

    def close(self) -> Awaitable[None]:
        made, self._made, self._transports = self._made, [], {}
        return _close(made)


async def _close(clients: list[Any]) -> None:
    for client in clients:
        await client.close()
