"""One request's way through the gateway: the runtime's attempt path, with the store's ceilings for a share."""

from contextlib import suppress

from aiohttp import web

from earmark.agents.errors import RunNotPermitted, Stopped
from earmark.orchestrator.budget.money import Pico, to_usd
from earmark.orchestrator.gateway.books import Books
from earmark.orchestrator.gateway.callers import Caller
from earmark.orchestrator.gateway.relay import Relay
from earmark.orchestrator.gateway.upstream import Upstream
from earmark.orchestrator.providers import labels
from earmark.orchestrator.providers.route import Route
from earmark.orchestrator.providers.streaming import last_frames
from earmark.orchestrator.runtime.attempt import attempt
from earmark.orchestrator.runtime.draft import Draft
from earmark.orchestrator.runtime.foreign import error_frame, output_limits
from earmark.orchestrator.runtime.scope import Scope
from earmark.orchestrator.runtime.screening import Quote
from earmark.orchestrator.store.ceilings import SHRINK
from earmark.orchestrator.wire.raw import Parsed

_WORTH_COUNTING = 10
"""A count is worth asking for if caution about the input is at least this fraction, one in ten, of the hold."""


class Passage(Draft):
    """A limit that the client named is kept, unless it says how far it may be lowered."""

    def __init__(self, scope: Scope, route: Route, parsed: Parsed, caller: Caller, books: Books) -> None:
        limit, floor = output_limits(parsed)
        if parsed.limit is not None or caller.min_output:
            floor = min(limit, caller.min_output or limit)
        super().__init__(scope, route, parsed.request, limit, floor, None)
        self._parsed, self._caller, self._books = parsed, caller, books
        self._room: Pico | None = None
        self.throttle = None  # a provider's 429 is for the client to act on

    @property
    def spendable(self) -> Pico | None:
        return self._room

    async def quote(self) -> Quote:
        """First at the cheap bound, which the store takes if there is plenty of room. Then as tight as it can be."""
        quote, request, verdict = self.price(), self.request, self._books.verdict
        if verdict is None:
            if request.is_opaque or (self._caller.input_bound or quote.input_bound) < quote.input_bound:
                quote = await self.counted(always=True)
            caution = (request.bound - request.likely) * quote.per_input
            is_loose = self.route.countable and self.route.transport.can_count and not request.is_counted
            self._books.can_shrink = self.floor < quote.limit or bool(is_loose and caution)
            return quote
        self._books.can_shrink = False
        caution, least = (request.bound - request.likely) * quote.per_input, quote.at(self.floor).hold
        if not request.is_counted and (caution * _WORTH_COUNTING >= quote.hold or least > (verdict.room or 0)):
            quote = await self.counted(always=True)
        fits_now = quote.at(self.floor).hold <= (verdict.room or 0)
        self._room = verdict.room if fits_now else verdict.room_later
        return self.lowered(quote)

    async def carry(self, client: web.BaseRequest, upstream: Upstream) -> web.StreamResponse:
        """Raises `Stopped` unless there is an answer of the provider's to pass on."""
        self.transport = relay = Relay(upstream, client, self.scope.chain.limits.stream_idle_s, self._figures)
        if self._parsed.stream:
            self.kind, self.sink = "stream", relay
        ending = b""
        try:
            await self._attempt()
        except Stopped as stop:
            if relay.fetched is None and relay.stream is None:
                raise
            ending = b"" if relay.said_error else error_frame(self.route.api, stop)
        if relay.stream is None:
            assert relay.fetched
            status, headers, body = relay.fetched
            return web.Response(status=status, body=body, headers=headers | self._figures())
        if self.answer:
            ending = b"".join(last_frames(self.answer, wants_usage=self._parsed.wants_usage))
        with suppress(Stopped):
            await relay.write(ending)
        return relay.stream

    async def _attempt(self) -> None:
        try:
            reply = await attempt(self)
        except RunNotPermitted as refused:
            if refused.refusal is not SHRINK:
                raise
            self.scope.ending = None
            reply = await attempt(self)
        if reply.usage and self.answer:
            self.scope.shared.memory.remember(self._parsed, reply.usage, self.answer.body)

    def _figures(self) -> dict[str, str]:
        """What is known now. For a stream that is its hold, and what remains while that is held."""
        row, verdict = self.row, self._books.verdict
        assert row and verdict
        figures = {labels.HOLD: row.hold, labels.COST: row.charge} if row.basis else {labels.HOLD: row.hold}
        returned = row.hold - row.charge if row.basis else 0
        for name, left in ((labels.RUN_REMAINING, verdict.run_left), (labels.TENANT_REMAINING, verdict.tenant_left)):
            if left is not None:
                figures[name] = max(0, left + returned)
        return {name: f"{to_usd(amount):f}" for name, amount in figures.items()}
