"""One request's way through the gateway: the runtime's attempt path, with the store's ceilings for a share."""

from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from earmark.agents.errors import Stopped
from earmark.agents.messages import Reply
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.gateway import shared_usage
from earmark.orchestrator.gateway.callers import Caller
from earmark.orchestrator.gateway.holds import GatewayHolds, NeedsCount
from earmark.orchestrator.gateway.relay import Relay
from earmark.orchestrator.providers import gateway_headers
from earmark.orchestrator.providers.route import Route
from earmark.orchestrator.providers.streaming import final_events
from earmark.orchestrator.runtime.attempt.attempt import attempt
from earmark.orchestrator.runtime.attempt.client_requests import error_frame, output_limits
from earmark.orchestrator.runtime.attempt.pending_call import PendingCall
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.wire.client_requests import ClientRequest, UsageCache


class GatewayCall(PendingCall):
    """A limit that the client named is kept, unless it says how far it may be lowered."""

    def __init__(
        self,
        state: BranchState,
        route: Route,
        parsed: ClientRequest,
        caller: Caller,
        holds: GatewayHolds,
        usage_cache: UsageCache,
    ) -> None:
        request, (limit, floor) = parsed.request, output_limits(parsed)
        if parsed.limit is not None or caller.min_output:
            floor = min(limit, caller.min_output or limit)
        if parsed.limit is not None and limit < request.billing.least_output:  # whether to take it is for the provider
            request.billing = replace(request.billing, least_output=max(1, limit))
        super().__init__(state, route, request, limit, floor, None)
        self._parsed, self._caller, self._holds = parsed, caller, holds
        self._usage_cache = usage_cache
        self._needs_count = False
        if not route.throttle.is_limited:
            self.throttle = None  # a provider's 429 is for the client to act on

    async def quote(self) -> Quote:
        """First at the cheap bound, which the store takes if there is plenty of room. Then as tight as it can be."""
        holds, route = self._holds, self.route
        quote = await super().quote()
        is_tight = self._needs_count or holds.queue_ahead or (self._caller.input_bound or 2**62) < quote.input_bound
        if is_tight:
            quote = self.lowered(await self.counted(always=True))
        holds.is_rough = not (is_tight or self.request.is_counted) and route.countable and route.transport.can_count
        least = quote if self.min_tokens == self.max_tokens else quote.at(min(quote.limit, self.floor))
        holds.least, holds.per_output = least.hold, quote.per_output
        return quote

    async def forward(self, client: web.BaseRequest) -> web.StreamResponse:
        """Raises `Stopped` unless there is an answer of the provider's to pass on."""
        self.sink = relay = Relay(client, self._parsed.stream, self.state.chain.limits.stream_idle_s, self.figures)
        self.kind = "stream" if self._parsed.stream else "text"
        ending = b""
        try:
            reply = await self._attempt()
        except Stopped as stop:
            if relay.fetched is None and relay.stream is None:
                raise
            ending = b"" if relay.said_error else error_frame(self.route.api, stop)
        else:
            await self._remember(reply)
        finally:
            self._holds.leave_queue()
            self.sink = None  # it refers back here, and a cycle would keep the bodies until the next collection
        if relay.stream is None:
            assert relay.fetched
            status, headers, body = relay.fetched
            return web.Response(status=status, body=body, headers=headers | self.figures())
        if self.answer:
            ending = b"".join(final_events(self.answer, wants_usage=self._parsed.wants_usage))
        with suppress(Stopped):
            await relay.write(ending)
        return relay.stream

    async def _attempt(self) -> Reply:
        try:
            return await attempt(self)
        except NeedsCount:
            self._needs_count = True
        return await attempt(self)

    async def _remember(self, reply: Reply) -> None:
        if reply.usage and self.answer:
            seen = self._usage_cache.remember(self._parsed, reply.usage, self.answer.body)
            if seen and self._caller.input_bound and self._caller.run:
                await shared_usage.share(self._holds.store, self._caller, self._parsed.key, seen)

    def figures(self) -> dict[str, str]:
        """What is known now. For a stream that is its hold, and what remains while that is held."""
        row, decision, figures, returned = self.row, self._holds.decision, {}, 0
        if not (row and decision):
            return {}
        if decision.is_held:
            figures[gateway_headers.HOLD] = row.hold
            if row.basis:
                figures[gateway_headers.COST], returned = row.charge, row.hold - row.charge
        for name, left in (
            (gateway_headers.RUN_REMAINING, decision.run_left),
            (gateway_headers.TENANT_REMAINING, decision.tenant_left),
        ):
            if left is not None:
                figures[name] = max(0, left + returned)
        return {name: f"{to_usd(amount):f}" for name, amount in figures.items()}
