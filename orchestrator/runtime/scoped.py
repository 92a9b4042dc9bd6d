"""Stock SDK clients whose every request takes the attempt path of one branch."""

import importlib
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import orjson

from earmark.agents.agent import DEFAULT_TOKENS, USEFUL_TOKENS
from earmark.agents.errors import SetupError, Stopped
from earmark.agents.messages import Reply
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.providers.clients import CLIENT_CLASSES, NO_KEY
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.transport import Chunk
from earmark.orchestrator.runtime.attempt import attempt
from earmark.orchestrator.runtime.draft import Draft
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.pump import Pump
from earmark.orchestrator.runtime.retry import note_retry, note_success
from earmark.orchestrator.runtime.scope import Scope
from earmark.orchestrator.runtime.screening import Quote, screen
from earmark.orchestrator.wire import APIS
from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.encoding import Json, encode
from earmark.orchestrator.wire.raw import Malformed, Parsed, model_of

_NOWHERE = "https://earmark.invalid"
"""A copy of the client that is given another transport reaches nothing, and holds no key."""
_FORWARDED = ("anthropic-beta", "openai-beta")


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
            return await self._answer(api, request, orjson.loads(await request.aread()))
        except (Malformed, orjson.JSONDecodeError) as error:
            return _failure(api or self._apis[0], Stopped("malformed_request", str(error)), 400)
        except SetupError as error:  # raised, it would be retried by one SDK and shown as a connection error
            return _failure(api or self._apis[0], Stopped("setup_error", str(error)), 400)
        except Stopped as stop:
            return _failure(api or self._apis[0], stop, 402)

    async def _answer(self, api: Api, request: httpx2.Request, body: Json) -> httpx2.Response:
        scope = self._scope
        route = scope.shared.routes[f"{api.name}:{model_of(body)}"]
        if not isinstance(stream_options := body.get("stream_options") or {}, dict):
            raise Malformed("stream_options must be an object.")
        headers = {name: request.headers[name] for name in _FORWARDED if name in request.headers}
        parsed = scope.shared.memory.parse(api, body, listed=route.listed, headers=headers)
        if request.url.path == api.count_path:
            await screen(scope, "count", route.name, Quote(), parsed.request)
            if (tokens := await route.transport.count(parsed.request)) is None:
                raise CallFailed("provider_error", f"{route.name} did not count the request.", retryable=False)
            return httpx2.Response(200, json={"input_tokens": tokens})
        limit = DEFAULT_TOKENS if parsed.limit is None else parsed.limit
        draft = Draft(scope, route, parsed.request, limit, min(limit, USEFUL_TOKENS), self._ceiling)
        retries = request.headers.get("x-stainless-retry-count", "0")
        draft.failures = int(retries) if retries.isdecimal() else 0
        if not parsed.stream:
            try:
                await self._call(draft, parsed)
            except ObserverError as error:
                return _failure(api, error, 402, reply=draft.answer and draft.answer.body)
            assert draft.answer
            return httpx2.Response(200, content=encode(draft.answer.body), headers={"content-type": "application/json"})
        pump = Pump[Reply](scope.chain.limits.stream_idle_s)
        draft.kind, draft.sink = "stream", pump
        await pump.start(self._call(draft, parsed))
        wants_usage = api.name != "openai-chat" or bool(stream_options.get("include_usage"))
        events = _Events(api, pump, draft, wants_usage)
        return httpx2.Response(200, stream=events, headers={"content-type": "text/event-stream"})

    async def _call(self, draft: Draft, parsed: Parsed) -> Reply:
        """One attempt: retrying is the SDK's business, and each of its tries comes back through here."""
        try:
            reply = await attempt(draft)
        finally:
            if draft.failures:
                note_retry(self._scope)
        note_success(self._scope)
        if reply.usage and draft.answer:
            self._scope.shared.memory.remember(parsed, reply.usage, draft.answer.body)
        return reply


class _Events(httpx2.AsyncByteStream):
    def __init__(self, api: Api, pump: Pump[Reply], draft: Draft, wants_usage: bool) -> None:
        self._api, self._pump, self._draft, self._wants_usage = api, pump, draft, wants_usage

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._pump.read():
                yield _framed(chunk)
        except Stopped as stop:
            yield _framed(Chunk("", "error", encode(self._api.error(stop.reason, str(stop))).decode()))
            return
        for chunk in self._draft.answer.tail if self._draft.answer else ():
            if self._wants_usage or chunk.data == "[DONE]":  # we ask for a usage chunk that the caller may not expect
                yield _framed(chunk)

    async def aclose(self) -> None:
        await self._pump.close()


def _framed(chunk: Chunk) -> bytes:
    name = "" if chunk.event == "message" else f"event: {chunk.event}\n"
    return "".join([name, *(f"data: {line}\n" for line in chunk.data.split("\n")), "\n"]).encode()


def _failure(api: Api, stop: Stopped, status: int, **attached: Json | None) -> httpx2.Response:
    """A provider's error keeps its status. A refusal tells the SDK not to try again."""
    body: Json = api.error(stop.reason, str(stop)) | attached
    headers = {"x-earmark-reason": stop.reason, "x-should-retry": "false"}
    if isinstance(stop, CallFailed):
        status = stop.status or (504 if stop.reason == "provider_timeout" else 502)
        body["error"] |= stop.error
        headers["x-should-retry"] = str(stop.retryable).lower()
        if stop.retry_after_s is not None:
            headers["retry-after-ms"] = str(round(min(stop.retry_after_s, 86_400) * 1000))
    return httpx2.Response(status, json=body, headers=headers)
