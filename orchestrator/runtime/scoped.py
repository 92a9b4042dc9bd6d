"""Stock SDK clients whose every request takes the attempt path of one branch."""

import importlib
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from earmark.agents.errors import SetupError, Stopped
from earmark.agents.messages import Reply
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.providers.clients import CLIENT_CLASSES, NO_KEY
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.streaming import encode_event, final_events
from earmark.orchestrator.providers.transport import StreamChunk
from earmark.orchestrator.runtime.call.attempt import attempt
from earmark.orchestrator.runtime.call.draft import Draft
from earmark.orchestrator.runtime.call.foreign import BETA_HEADERS, as_error, error_frame, output_limits
from earmark.orchestrator.runtime.call.pump import Pump
from earmark.orchestrator.runtime.call.screening import Quote, screen
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.tree.scope import Scope
from earmark.orchestrator.store.journal import Entry
from earmark.orchestrator.wire import APIS
from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.client_requests import ClientRequest, MalformedRequest, model_of, parse_json
from earmark.orchestrator.wire.encoding import Json, encode

_NOWHERE = "https://earmark.invalid"
"""A copy of the client that is given another transport reaches nothing, and holds no key."""
_CONTENT_TYPES = ({"content-type": "application/json"}, {"content-type": "text/event-stream"})


def scoped_client(scope: Scope, provider: str, ceiling: Pico | None) -> Any:
    if provider not in CLIENT_CLASSES:
        raise SetupError(f"There are scoped clients for anthropic and openai, not for {provider!r}.")
    http_client = httpx2.AsyncClient(transport=_Metered(scope, provider, ceiling))
    make = getattr(importlib.import_module(provider), CLIENT_CLASSES[provider])
    return make(api_key=NO_KEY, base_url=_NOWHERE, http_client=http_client)


class _Metered(httpx2.AsyncBaseTransport):
    def __init__(self, scope: Scope, vendor: str, ceiling: Pico | None) -> None:
        self._scope, self._ceiling = scope, ceiling
        self._apis = [api for api in APIS.values() if api.vendor == vendor]

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        path = request.url.path
        api = next((api for api in self._apis if path in (api.path, api.count_path)), None)
        try:
            if api is None or request.method != "POST":
                message = f"{request.method} {path:.80} has no price, so a scoped client can't send it."
                raise self._scope.refuse(Refusal("unpriced_endpoint", message))
            return await self._answer(api, request, parse_json(await request.aread()))
        except MalformedRequest as error:
            return _failure(api or self._apis[0], Stopped("malformed_request", str(error)), 400)
        except SetupError as error:  # raised, it would be retried by one SDK and shown as a connection error
            return _failure(api or self._apis[0], Stopped("setup_error", str(error)), 400)
        except Stopped as stop:
            return _failure(api or self._apis[0], stop, 402)

    async def _answer(self, api: Api, request: httpx2.Request, body: Json) -> httpx2.Response:
        scope = self._scope
        route = scope.shared.routes[f"{api.name}:{model_of(body)}"]
        headers = {name: request.headers[name] for name in BETA_HEADERS if name in request.headers}
        parsed = scope.shared.memory.parse(api, body, listed=route.listed, headers=headers)
        if request.url.path == api.count_path:
            await screen(scope, "count", route.name, Quote(), parsed.request)
            if (tokens := await route.transport.count(parsed.request)) is None:
                raise CallFailed("provider_error", f"{route.name} did not count the request.", retryable=False)
            return httpx2.Response(200, json={"input_tokens": tokens})
        draft = Draft(scope, route, parsed.request, *output_limits(parsed), self._ceiling)
        retries = request.headers.get("x-stainless-retry-count", "0")
        draft.failures = int(retries) if retries.isdecimal() else 0
        return await _Exchange(draft, parsed).respond()


class _Exchange(httpx2.AsyncByteStream):
    """One attempt: retrying is the SDK's business, and each of its tries comes back through here."""

    def __init__(self, draft: Draft, parsed: ClientRequest) -> None:
        self._draft, self._parsed, self._scope = draft, parsed, draft.scope
        self._frames: list[bytes] = []

    async def respond(self) -> httpx2.Response:
        draft, scope, stream = self._draft, self._scope, self._parsed.stream
        if journal := scope.shared.journal:
            asked = f"{self._parsed.key.hex()}{self._parsed.limit}{stream:d}{self._parsed.wants_usage:d}"
            self._key = f"{journal.thread(scope.path, asked)}reply"
            if (recorded := journal.recall(scope.path, self._key)) is not None:
                scope.steps += 1
                return httpx2.Response(200, content=recorded.encode(), headers=_CONTENT_TYPES[stream])
            draft.record = self._entries
        if stream:
            self._pump = Pump[Reply](scope.chain.limits.stream_idle_s)
            draft.kind, draft.sink = "stream", self._pass_on
            await self._pump.start(self._call())
            return httpx2.Response(200, stream=self, headers=_CONTENT_TYPES[stream])
        try:
            await self._call()
        except ObserverError as error:
            return _failure(draft.route.api, error, 402, reply=draft.answer and draft.answer.body)
        return httpx2.Response(200, content=self._rest(), headers=_CONTENT_TYPES[stream])

    async def _call(self) -> Reply:
        draft, scope = self._draft, self._scope
        reply = await attempt(draft)
        if reply.usage and draft.answer:
            scope.shared.memory.remember(self._parsed, reply.usage, draft.answer.body)
        await scope.commit()
        return reply

    async def _pass_on(self, chunk: StreamChunk) -> None:
        if self._draft.record:
            self._frames.append(encode_event(chunk))
        await self._pump(chunk)

    def _rest(self) -> bytes:
        """What is left to give the SDK once the call is settled."""
        answer = self._draft.answer
        assert answer
        if self._parsed.stream:
            return b"".join(final_events(answer, wants_usage=self._parsed.wants_usage))
        return encode(answer.body)

    def _entries(self, _: Reply) -> list[Entry]:
        journal = self._scope.shared.journal
        assert journal
        return [journal.entry(self._scope.path, self._key, b"".join([*self._frames, self._rest()]).decode())]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._pump.read():
                yield encode_event(chunk)
        except Stopped as stop:
            yield error_frame(self._draft.route.api, stop)
        else:
            yield self._rest()

    async def aclose(self) -> None:
        await self._pump.close()


def _failure(api: Api, stop: Stopped, status: int, **attached: Json | None) -> httpx2.Response:
    status, headers, body = as_error(api, stop, status)
    return httpx2.Response(status, json=body | attached, headers=headers)
