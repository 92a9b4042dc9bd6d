"""What a gateway answers to a caller with a key."""

import asyncio
import re
from collections.abc import Callable
from functools import lru_cache

import orjson
from aiohttp import web

from earmark.agents.errors import Stopped
from earmark.guards import Chain
from earmark.orchestrator.budget.money import optional_usd, to_usd
from earmark.orchestrator.gateway import shared_usage
from earmark.orchestrator.gateway.callers import Caller
from earmark.orchestrator.gateway.gateway_call import GatewayCall
from earmark.orchestrator.gateway.holds import GatewayHolds, WaitQueues
from earmark.orchestrator.gateway.metrics import Metrics
from earmark.orchestrator.gateway.refusals import refusal
from earmark.orchestrator.gateway.relay import query_of
from earmark.orchestrator.gateway.upstream import Upstream
from earmark.orchestrator.ledger import Account
from earmark.orchestrator.providers.route import Route
from earmark.orchestrator.providers.routes import Routes
from earmark.orchestrator.runtime.attempt.client_requests import BETA_HEADERS
from earmark.orchestrator.runtime.attempt.guarding import check_guards
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.state.margin import Margin
from earmark.orchestrator.runtime.state.run import RunState
from earmark.orchestrator.runtime.state.settings import Listener, RunSettings
from earmark.orchestrator.store.ceilings import Ceilings
from earmark.orchestrator.store.database import Database
from earmark.orchestrator.store.store import Store
from earmark.orchestrator.wire import APIS
from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.client_requests import ClientRequest, MalformedRequest, UsageCache, model_of, parse_json
from earmark.orchestrator.wire.encoding import Json, encode


def public_path(path: str) -> str:
    """OpenAI's paths are written from a base URL that ends in /v1."""
    return path if path.startswith("/v1/") else f"/v1{path}"


MAX_BODY_BYTES = 32 * 2**20
CALLS = {public_path(api.path): api for api in APIS.values()}
COUNTS = {public_path(api.count_path): api for api in reversed(APIS.values())}
MODELS = re.compile(r"/v1/models(/\w[\w.:-]{0,199})?", re.A)
REMAINING = "/v1/earmark/remaining"
_FORWARDED = (*BETA_HEADERS, "anthropic-version")
_UPLOAD_S = 120


def api_of(request: web.BaseRequest) -> Api:
    """By its path, or else by the headers that only one API's clients send."""
    if api := CALLS.get(request.path) or COUNTS.get(request.path):
        return api
    return next(api for api in APIS.values() if all(name in request.headers for name in api.headers))


class Endpoints:
    def __init__(
        self,
        store: Store,
        routes: Routes,
        chain: Chain,
        queues: WaitQueues,
        metrics: Metrics,
        listeners: list[Listener],
    ) -> None:
        self._store, self._routes, self._chain = store, routes, chain
        self._queues, self._metrics, self._listeners = queues, metrics, listeners
        self._usage_cache = UsageCache(65_536)
        self._margins: Callable[[str, str], dict[str, Margin]] = lru_cache(4_096)(lambda tenant, run: {})

    async def call(self, api: Api, request: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        route, parsed, _ = await self._parse(api, request, caller)
        holds = GatewayHolds(self._store, self._queues, caller)
        gateway_call = GatewayCall(self._state(caller, holds), route, parsed, caller, holds, self._usage_cache)
        try:
            return await gateway_call.forward(request)
        except Stopped as stop:
            response = refusal(api, stop, self._metrics)
            response.headers.update(gateway_call.figures())
            return response
        finally:
            if gateway_call.row:
                self._metrics.charged(gateway_call.row)

    async def count(self, api: Api, request: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        """It is free, but it shows the provider the prompt, so the guards see it first."""
        route, parsed, body = await self._parse(api, request, caller)
        await check_guards(self._state(caller), "count", route.name, Quote(), parsed.request)
        return await self._fetch(route.provider, request, api.count_path + query_of(request), encode(body))

    async def models(self, api: Api, request: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        paging = {name: request.query[name] for name in ("limit", "after_id", "before_id") if name in request.query}
        path = str(request.rel_url.with_query(paging))
        return await self._fetch(api.name, request, path if api.path in CALLS else path.removeprefix("/v1"), None)

    async def remaining(self, api: Api, request: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        tenant = caller.key.tenant

        def read(db: Database, now: float) -> Json:
            ceilings = Ceilings(db, now)
            run = ceilings.run(caller.run, tenant, caller.feature or "", create=False) if caller.run else None
            return {
                what: ceiling
                and {
                    "name": name,
                    "cap": optional_usd(ceiling.cap),
                    "remaining": optional_usd(ceiling.left),
                    "spent": to_usd(ceiling.spent),
                    "held": to_usd(ceiling.held),
                }
                for what, name, ceiling in (("run", caller.run, run), ("tenant", tenant, ceilings.tenant(tenant)[1]))
            }

        figures = await self._store._backend.apply(read, tenant)
        return web.Response(
            body=orjson.dumps(figures, default=lambda amount: f"{amount:f}"), content_type="application/json"
        )

    async def _fetch(self, prefix: str, request: web.BaseRequest, path: str, body: bytes | None) -> web.Response:
        upstream = self._routes.transport(prefix)
        assert isinstance(upstream, Upstream)
        status, headers, content = await upstream.fetch(path, _forwarded(request), body)
        return web.Response(status=status, body=content, headers=headers)

    async def _parse(self, api: Api, request: web.BaseRequest, caller: Caller) -> tuple[Route, ClientRequest, Json]:
        """What is sent on is encoded again from what was read here, so it is exactly what was priced."""
        body = parse_json(await _body(request))
        prefix, _, model = model_of(body).partition(":")
        if model and (provider := self._routes.providers.get(prefix)):
            body["model"] = model
        else:
            provider = self._routes.providers[api.name]
        if (spoken := APIS[provider.wire_format]) is not api:
            raise MalformedRequest(f"The models of {provider.prefix} are served at {public_path(spoken.path)}.")
        route = self._routes[f"{provider.prefix}:{body['model']}"]
        if route.model != body["model"]:
            raise MalformedRequest("The model's name has spaces around it.")
        headers, tenant = _forwarded(request), caller.key.tenant
        parsed = self._usage_cache.parse(route.dialect, body, headers=headers, owner=tenant)
        if caller.run and caller.input_bound and caller.input_bound < parsed.request.bound:
            await shared_usage.recall(self._store, caller, self._usage_cache)
            parsed = self._usage_cache.parse(route.dialect, body, headers=headers, owner=tenant)
        return route, parsed, body

    def _state(self, caller: Caller, holds: GatewayHolds | None = None) -> BranchState:
        """A run of one call, with no cap of its own: the caps are in the store."""
        settings = RunSettings(
            id=caller.run,
            tenant=caller.key.tenant,
            feature=caller.feature,
            limits=self._chain.limits,
            routes=self._routes,
            listeners=self._listeners,
            watched=bool(self._listeners),
        )
        run = RunState(
            settings,
            holds.account if holds else Account(None),
            holds=holds,
            margins=self._margins(caller.key.tenant, caller.run),
        )
        return BranchState(run, run.account, self._chain, path=caller.agent)


async def _body(request: web.BaseRequest) -> bytes:
    too_large = Stopped("request_too_large", f"The body is larger than {MAX_BODY_BYTES // 2**20} MB.")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        if request.content.is_eof():
            return await request.read()
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with asyncio.timeout(_UPLOAD_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, ConnectionError, TimeoutError):
        raise MalformedRequest("The body did not arrive whole.") from None


def _forwarded(request: web.BaseRequest) -> dict[str, str]:
    headers = {name: ",".join(request.headers.getall(name)) for name in _FORWARDED if name in request.headers}
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise Stopped("malformed_header", f"{' and '.join(headers)} must be printable ASCII.")
    return headers
