"""The providers behind a gateway, whose replies pass through to its clients."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from earmark.agents._errors import SetupError, Stopped
from earmark.orchestrator._providers.access import asked_for, is_set_up, pointed_at
from earmark.orchestrator._providers.built_in import BUILT_IN
from earmark.orchestrator._providers.connection import Connection, Response
from earmark.orchestrator._providers.failures import CallFailed, scrubbed
from earmark.orchestrator._providers.pools import Pools
from earmark.orchestrator._providers.provider import Provider
from earmark.orchestrator._providers.registry import at_host, by_prefix
from earmark.orchestrator._providers.sending import HttpTransport, connection_to
from earmark.orchestrator._providers.streaming import encode_event
from earmark.orchestrator._providers.transport import ChunkSink, ModelResponse, StreamChunk
from earmark.orchestrator._runtime.attempt.client_requests import ReadToEnd
from earmark.orchestrator._runtime.attempt.hold import ABANDONED
from earmark.orchestrator._wire.api import ErrorInReply
from earmark.orchestrator._wire.encoding import repaired
from earmark.orchestrator._wire.request import Request
from earmark.orchestrator.gateway._relay import Relay, UpstreamResponse, query_of

_RETURNED = re.compile(
    r"content-type|(x-)?request-id|retry-after(-ms)?|x-should-retry|openai-(version|processing-ms|model)"
    r"|(anthropic|x)-(ratelimit|priority)-.*|x-codex-turn-state|x-reasoning-included",
    re.I,
)
"""Others may name the provider account, or set its cookies."""
_SHORTEST_SECRET = 12
"""A shorter key is a placeholder like `none`, which a reply may hold by chance."""


def gateway_providers(
    given: Iterable[Provider], urls: Mapping[str, str | None], keys: Mapping[str, str]
) -> list[Provider]:
    """The providers, with the URLs and keys of a gateway's options, which are by prefix."""
    providers = by_prefix(given := list(given) if isinstance(given, Iterable) else given)
    if unknown := keys.keys() - providers.keys():
        raise SetupError(f"provider_keys are per provider ({', '.join(providers)}), and not for {unknown.pop()!r}.")
    for prefix, each in providers.items():
        if each.uses_sdk_environment and prefix in BUILT_IN and not each.url:
            providers[prefix] = replace(each, url=each.default_url)  # its URL variable is how clients find the gateway
        elif each in given:
            providers[prefix] = asked_for(each)
    for prefix, url in urls.items():
        for each in at_host(prefix, providers) if url else ():
            root = (url or "").strip().rstrip("/").removesuffix("/v1")
            providers[each.prefix] = pointed_at(each, f"{root}/v1")
    for prefix, each in providers.items():
        if key := keys.get(prefix) or keys.get(each.same_host_as or ""):
            providers[prefix] = replace(each, api_key=key)
    return list(providers.values())


def is_served(provider: Provider) -> bool:
    """It is served if it has a client, a key, or a URL that may need none."""
    return is_set_up(provider)


def connect(provider: Provider, pools: Pools) -> "Upstream":
    if not is_served(provider):
        host = provider.same_host_as or provider.prefix
        raise Stopped("provider_not_served", f"This gateway has no key or URL for {host}.")
    return Upstream(connection_to(provider, pools))


class Upstream(HttpTransport):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.is_gateway = False
        self._secrets = [key for key in connection.keys if len(key) >= _SHORTEST_SECRET]

    async def send(self, request: Request, limit: int, sink: ChunkSink | None) -> ModelResponse:
        assert isinstance(sink, Relay)
        if sink.client.transport is None:
            raise CallFailed(ABANDONED, "The client left before the call was sent.", billed=False)
        path = request.prefix.api.path + query_of(sink.client)
        return await self._exchange(path, request, limit, sink, stream=sink.wants_stream)

    async def _receive(self, response: Response, request: Request, sink: ChunkSink | None) -> ModelResponse:
        assert isinstance(sink, Relay)
        if not (sink.wants_stream and response.status == 200 and _is_stream(response)):
            sink.fetched = fetched = self._cleaned(response, await response.read())
            return self._whole(*fetched)
        await sink.begin(self._returned(response), self._clean)
        try:
            return await super()._receive(response, request, ReadToEnd(sink))
        except ErrorInReply as said:
            with suppress(Stopped):
                await sink.write(self._clean_error(encode_event(StreamChunk("", *said.event))))
            sink.said_error = True
            raise

    async def fetch(self, path: str, headers: dict[str, str], body: bytes | None) -> UpstreamResponse:
        """For what is free. Without a body it is a GET."""
        return self._cleaned(*await self._free_request(path, headers, body))

    def _cleaned(self, response: Response, body: bytes) -> UpstreamResponse:
        if response.status != 200:
            body = self._clean_error(body)
        elif body.isascii() and b"\\u" not in body:  # nothing to repair, and a reply of embeddings can be large
            body = self._clean(body)
        else:
            body = self._clean(repaired(body.decode(errors="replace")).encode())
        return UpstreamResponse(response.status, self._returned(response), body)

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


def _is_stream(response: Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")
