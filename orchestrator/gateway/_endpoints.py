"""What a gateway answers to a caller with a key."""

import asyncio
from collections.abc import Callable, Iterable
from functools import lru_cache

import orjson
from aiohttp import web

from earmark.agents._errors import Stopped
from earmark.guards import Chain
from earmark.orchestrator._budget.money import optional_usd, to_usd
from earmark.orchestrator._ledger import Account
from earmark.orchestrator._providers.routes import Routes
from earmark.orchestrator._runtime.attempt.client_requests import BETA_HEADERS, FREE_HEADERS
from earmark.orchestrator._runtime.attempt.guarding import check_guards
from earmark.orchestrator._runtime.attempt.quote import Quote
from earmark.orchestrator._runtime.state.branch import BranchState
from earmark.orchestrator._runtime.state.margin import Margin
from earmark.orchestrator._runtime.state.run import RunState
from earmark.orchestrator._runtime.state.settings import Listener, RunSettings
from earmark.orchestrator._store.ceilings import Ceilings
from earmark.orchestrator._store.database import Database
from earmark.orchestrator._store.store import Store
from earmark.orchestrator._wire.api import Api
from earmark.orchestrator._wire.client_requests import MalformedRequest, parse_json
from earmark.orchestrator._wire.encoding import Json, encode
from earmark.orchestrator.gateway._admission import RequestAdmitter
from earmark.orchestrator.gateway._callers import Caller
from earmark.orchestrator.gateway._config import Config
from earmark.orchestrator.gateway._gateway_call import GatewayCall
from earmark.orchestrator.gateway._holds import GatewayHolds, WaitQueues
from earmark.orchestrator.gateway._paths import CALLS
from earmark.orchestrator.gateway._relay import query_of
from earmark.orchestrator.gateway._upstream import Upstream

MAX_BODY_BYTES = 32 * 2**20
_SHAPING = (*BETA_HEADERS, "anthropic-version")
_UPLOAD_S = 120


class Endpoints:
    def __init__(
        self,
        store: Store,
        routes: Routes,
        chain: Chain,
        queues: WaitQueues,
        config: Config,
        listeners: list[Listener],
    ) -> None:
        self._store, self._routes, self._chain = store, routes, chain
        self._queues, self._listeners = queues, listeners
        self._admission, self._free_headers = RequestAdmitter(store, routes, config), FREE_HEADERS | config.headers
        self._margins: Callable[[str, str], dict[str, Margin]] = lru_cache(4_096)(lambda tenant, run: {})

    async def call(self, api: Api, request: web.BaseRequest, caller: Caller) -> GatewayCall:
        """The call, ready to be forwarded."""
        admitted = await self._admission.admit(api, parse_json(await _body(request)), _forwarded(request), caller)
        if passed_on := self._free_headers.intersection(map(str.lower, request.headers)):
            admitted.parsed.request.labels = _forwarded(request, passed_on)
        holds = GatewayHolds(self._store, self._queues, caller)
        return GatewayCall(self._state(caller, holds), admitted, caller, holds, self._admission)

    async def count(self, api: Api, request: web.BaseRequest, caller: Caller) -> web.StreamResponse:
        """It is free, but it shows the provider the prompt, so the guards see it first."""
        body = parse_json(await _body(request))
        route, parsed, *_ = await self._admission.admit(api, body, _forwarded(request), caller)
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


def _forwarded(request: web.BaseRequest, names: Iterable[str] = _SHAPING) -> dict[str, str]:
    headers = {name: ",".join(request.headers.getall(name)) for name in names if name in request.headers}
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise Stopped("malformed_header", f"{' and '.join(headers)} must be printable ASCII.")
    return headers
