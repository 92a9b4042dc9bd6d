"""Fitting a conversation's next call to the money and the context window, before it has to be refused."""

from collections.abc import Callable
from typing import Literal, Self

from earmark.agents.messages import Usage
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico, shown, to_pico
from earmark.orchestrator.runtime.attempt.pending_call import PendingCall
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.wire.api import PrefixVariant

WRITE_UP = (
    "This is your last reply, and tools are off. Write up what you have found so far, with its sources, "
    "and say what is still open."
)
_WRITE_UP_TOKENS = 512
_NEXT_RESULT_TOKENS = 4_000
"""A forecast allows for this much of the next tool result. A longer one can be clipped."""
_SQUEEZES = 5


class CallDoesNotFit(Exception):
    """Raised out of the turn, so that the application or the sponsor can be asked before the defaults apply."""

    KINDS = frozenset({"money", "context"})

    def __init__(self, of: Literal["money", "context"], needed: Pico) -> None:
        self.of, self.needed = of, needed


class AgentCall(PendingCall):
    """Beyond lowering the limit, it may make the call a write-up, give up caching, and clip tool results."""

    may_ask: frozenset[str] = frozenset()
    """The shortages that are raised as `CallDoesNotFit`."""
    stop_reason: Refusal | None = None
    """Set once this call is a write-up."""

    def __init__(self, state: BranchState, transcript: Transcript) -> None:
        settings, self.transcript = transcript.settings, transcript
        ceiling = None if settings.ceiling is None else to_pico(settings.ceiling)
        PendingCall.__init__(
            self, state, transcript.route, transcript.request, settings.max_tokens, settings.min_tokens, ceiling
        )
        self.sparing = not (transcript.last and transcript.last.finish == "cut_off")

    def following(self, earlier: "AgentCall") -> Self:
        """The same step, drafted again after a remedy."""
        self.spent, self.stop_reason, self.may_ask = earlier.spent, earlier.stop_reason, earlier.may_ask
        self.failures = earlier.failures if earlier.route is self.route else 0
        return self

    async def quote(self) -> Quote:
        quote, left, request, window = self.price(), self.spendable, self.request, self.route.tariff.context_window
        crowded = window and request.likely + self.floor > window
        if (left is None or 3 * quote.hold <= left) and not crowded and not request.is_opaque:
            return quote
        if crowded and window and not quote.unpriced:
            await self._fit_window(window - self.floor)
        quote = await self.counted()
        return quote if quote.unpriced else self.lowered(await self._fit_money(quote))

    async def _fit_window(self, room: int) -> None:
        quote = await self.counted(always=True)
        if self.request.likely <= room:
            return
        if "context" in self.may_ask:
            raise CallDoesNotFit("context", quote.hold)
        # Well below the brim, or every later step would rewrite the history and miss the cache.
        await self._squeeze(lambda: self.request.likely - room * 3 // 4, "the context window", by_bound=False)

    async def _fit_money(self, quote: Quote) -> Quote:
        state, transcript, available = self.state, self.transcript, self.state.account.available
        needed = quote.at(self.floor).hold
        goes_on = transcript.has_results and bool(transcript.settings.tools) and not transcript.variant.tools_off
        if goes_on:
            needed = max(needed, self._forecast(quote))
        short = available is not None and needed > available
        if short and "money" in self.may_ask:
            raise CallDoesNotFit("money", needed)
        if short and goes_on:
            transcript.conclude(WRITE_UP)
            remedy = "give it a larger share" if state.has_own_share else "raise the budget"
            figures = f"{state.path} needed {shown(needed)} to go on and had {shown(available or 0)} left"
            self.stop_reason = Refusal(
                state.short_of(needed).code, f"{figures}, so it wrote up its findings; {remedy}."
            )
        if self._excess() > 0 and transcript.variant.cache != "default" and self.route.api.caches_on_request:
            transcript.vary(transcript.variant._replace(cache="default"))  # a cache write costs a quarter more
        if self._excess() > 0:
            await self._squeeze(self._excess, "the money left", by_bound=True)
        return self.price()

    def _excess(self) -> int:
        """By how many input tokens the call is too dear, at its floor."""
        quote, left = self.price().at(self.floor), self.spendable
        if left is None or quote.declared or not quote.per_input:
            return 0
        return -((left - quote.hold) // quote.per_input)

    def _forecast(self, quote: Quote) -> Pico:
        """What this call will probably cost, and the hold of a write-up after it."""
        if quote.declared:
            return 2 * quote.hold
        reply, likely = self.transcript.last, self.request.likely
        last = (reply and reply.usage) or Usage(0, self.floor)
        caches = bool(last.cache_read_tokens or last.cache_write_tokens)
        read = min(likely, last.input_tokens) if caches else 0
        usage = Usage(likely, last.output_tokens, read, likely - read if caches else 0)
        expected = self.route.rates(usage).cost(usage)
        result = min(len(self.request.items[-1]), _NEXT_RESULT_TOKENS)
        grown = likely + last.output_tokens + result + _WRITE_UP_TOKENS
        terms = self.route.request_prefix(self.transcript.settings, PrefixVariant(tools_off=True)).billing
        per_input, per_output = self.route.highest_rates(terms, grown)
        return expected + grown * per_input + self.floor * per_output

    async def _squeeze(self, excess: Callable[[], int], what: str, *, by_bound: bool) -> None:
        request, before = self.request, self.request.size
        for _ in range(_SQUEEZES):
            if excess() > 0 and (self.transcript.has_results or not by_bound):
                await self.counted(always=True)
            if (tokens := excess()) <= 0:
                break
            per_token = min(6, request.size / request.likely) if request.is_counted else 1 if by_bound else 3
            if not self.transcript.clip_results(int(tokens * per_token) + 64, spare_the_old=by_bound):
                break
        if request.size < before and (not by_bound or excess() <= 0):
            self.state.adapted("clipped_tool_results", f"by {before - request.size:,} bytes, to fit {what}")
