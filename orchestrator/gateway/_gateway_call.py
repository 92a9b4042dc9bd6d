"""One request's way through the gateway: the runtime's attempt path, with the store's ceilings for a share."""

import re
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from earmark.agents._errors import Stopped
from earmark.agents._messages import Reply
from earmark.guards import Refusal
from earmark.orchestrator._budget.money import to_usd
from earmark.orchestrator._ledger import Row
from earmark.orchestrator._providers import gateway_headers
from earmark.orchestrator._providers.streaming import final_events
from earmark.orchestrator._runtime.attempt.client_errors import OVER_BUDGET, error_frame
from earmark.orchestrator._runtime.attempt.client_requests import ClientCall
from earmark.orchestrator._runtime.attempt.quote import Quote
from earmark.orchestrator._runtime.state.branch import BranchState
from earmark.orchestrator._store.journal import Entry
from earmark.orchestrator.gateway import _shared_usage as shared_usage
from earmark.orchestrator.gateway._admission import AdmittedRequest, RequestAdmitter
from earmark.orchestrator.gateway._callers import Caller
from earmark.orchestrator.gateway._config import UNLIMITED_REASONING
from earmark.orchestrator.gateway._holds import GatewayHolds, NeedsCount
from earmark.orchestrator.gateway._relay import Relay

_VERSION = re.compile(r"_(\d{8}|preview|options)\b.*")
"""What a tool's type has after the name of its ceiling."""
_HOLDS_A_WINDOW = (
    "This model reasons past its output limit, so a call holds a whole context window; "
    f"have the gateway's operator add {UNLIMITED_REASONING} to [ceilings] in --config FILE."
)


class GatewayCall(ClientCall):
    def __init__(
        self,
        state: BranchState,
        admitted: AdmittedRequest,
        caller: Caller,
        holds: GatewayHolds,
        admission: RequestAdmitter,
    ) -> None:
        route, parsed, known, self._ceilings, self.unmetered_ceiling = admitted
        request = parsed.request
        if parsed.limit is not None and parsed.limit < request.billing.least_output:  # the provider may take it, or not
            request.billing = replace(request.billing, least_output=max(1, parsed.limit))
        super().__init__(state, route, parsed, known, min_output=caller.min_output)
        self._caller, self._holds, self._admission = caller, holds, admission
        self._needs_count = False
        if not route.throttle.is_limited:
            self.throttle = None  # a provider's 429 is for the client to act on

    def price(self) -> Quote:
        quote = super().price()
        if quote.unpriced:
            return quote._replace(unpriced=self._with_advice(quote.unpriced))
        return quote._replace(hold=quote.hold + self._ceilings) if self._ceilings else quote

    def _with_advice(self, refusal: Refusal) -> Refusal:
        """A runtime's advice names options that a gateway's client doesn't have."""
        features, operator = self.request.billing.features, "have the gateway's operator"
        if self.route.unpriced:
            advice = f"fix the name, or {operator} give its price with --prices FILE"
        elif refusal.code != "unbounded_cost":
            return refusal
        elif not features:
            advice = f"{operator} give it a context_window with --prices FILE"
        elif (name := features[0].name) is None:
            advice = "drop it"
        elif features[0].is_unknown:
            advice = f"drop it, or {operator} add {name:.60} to --config FILE: under [allow] if free, else [ceilings]"
        else:
            advice = f"drop it, or {operator} add {_VERSION.sub('', name):.60} to [ceilings] in --config FILE"
        return Refusal(refusal.code, f"{refusal.message.rsplit('; ', 1)[0]}; {advice}.")

    async def quote(self) -> Quote:
        """First at the cheap bound, which the store takes if there is plenty of room. Then as tight as it can be."""
        holds, route = self._holds, self.route
        if isinstance(self.sink, Relay):
            self.sink.fetched = None  # the rejection of an earlier attempt is not this one's answer
        quote = await super().quote()
        is_tight = self._needs_count or holds.queue_ahead or (self._caller.input_bound or 2**62) < quote.input_bound
        if is_tight:
            quote = self.lowered(await self.counted(always=True))
        holds.is_rough = not (is_tight or self._counted) and route.countable and route.transport.can_count
        least = quote if self.min_tokens == self.max_tokens else quote.at(min(quote.limit, self.floor))
        holds.least, holds.per_output, holds.names_limit = least.hold, quote.per_output, self.parsed.limit is not None
        return quote._replace(declared=True) if self._ceilings else quote

    async def forward(self, client: web.BaseRequest) -> web.StreamResponse:
        """Raises `Stopped` unless there is an answer of the provider's to pass on."""
        self.sink = relay = Relay(client, self.parsed.stream, self.state.chain.limits.stream_idle_s, self.figures)
        self.record, ending = self._entries, b""
        try:
            reply = await self.attempt()
        except Stopped as stop:
            if self.route.reasons_past_limit and stop.reason in OVER_BUDGET:
                raise Stopped(stop.reason, f"{stop} {_HOLDS_A_WINDOW}") from None
            if relay.fetched is None and relay.stream is None:
                raise
            ending = b"" if relay.said_error else error_frame(self.route.api, stop)
        else:
            await self._remember(reply)
        finally:
            self._holds.leave_queue()
            self.sink = self.record = None  # they refer back here, and a cycle keeps the bodies until a collection
        if relay.stream is None:
            assert relay.fetched
            status, headers, body = relay.fetched
            return web.Response(status=status, body=body, headers=headers | self.figures())
        if self.answer:
            ending = b"".join(final_events(self.answer, wants_usage=self.parsed.wants_usage))
        with suppress(Stopped):
            await relay.write(ending)
        return relay.stream

    async def attempt(self) -> Reply:
        try:
            return await super().attempt()
        except NeedsCount:
            self._needs_count = True
        return await super().attempt()

    def _entries(self, reply: Reply) -> list[Entry]:
        return self._admission.passed_through.learn(self._caller.key.tenant, self.route.provider, self.names_in(reply))

    async def _remember(self, reply: Reply) -> None:
        if reply.usage and self.answer:
            seen = self._admission.usage_cache.remember(self.parsed, reply.usage, self.answer.body)
            if seen and self._caller.input_bound and self._caller.run:
                await shared_usage.share(self._holds.store, self._caller, self.parsed.key, seen)

    @property
    def held_row(self) -> Row | None:
        """Its row, if the store has taken the hold."""
        return self.row if self._holds.decision and self._holds.decision.is_held else None

    def figures(self) -> dict[str, str]:
        """What is known now. For a stream that is its hold, and what remains while that is held."""
        decision, amounts, returned, headers = self._holds.decision, {}, 0, {}
        if not decision:
            return {}
        if row := self.held_row:
            amounts[gateway_headers.HOLD], headers = row.hold, self.limit_header()
            if row.basis:
                amounts[gateway_headers.COST], returned = row.charge, row.hold - row.charge
        elif decision.resets:
            headers[gateway_headers.RESETS] = f"{decision.resets:%Y-%m-%dT%H:%M:%SZ}"
        for name, left in (
            (gateway_headers.RUN_REMAINING, decision.run_left),
            (gateway_headers.TENANT_REMAINING, decision.tenant_left),
        ):
            if left is not None:
                amounts[name] = max(0, left + returned)
        return headers | {name: f"{to_usd(amount):f}" for name, amount in amounts.items()}
