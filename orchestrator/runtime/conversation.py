"""A conversation on a branch: what stands between an agent's loop and the attempt path."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from earmark.agents.branch import Model, Settings
from earmark.agents.callbacks import off_loop
from earmark.agents.errors import RunNotPermitted, SetupError, Stopped
from earmark.agents.messages import Message, Reply, ToolResults, Usage, User
from earmark.agents.saving import from_saved, to_saved
from earmark.agents.toolbox import not_run
from earmark.guards import Refusal
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import Pico, shown, to_pico, to_usd
from earmark.orchestrator.policy import Shortfall, SkipOptional, Stop, Summarize, SwitchModel, TopUp, Wait
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.transport import Chunk, Sink
from earmark.orchestrator.runtime.fit import Fit, Short
from earmark.orchestrator.runtime.observer import ObserverError
from earmark.orchestrator.runtime.retry import persist
from earmark.orchestrator.runtime.scope import Scope
from earmark.orchestrator.runtime.tape import Tape
from earmark.orchestrator.runtime.transcript import Transcript
from earmark.orchestrator.store.journal import Entry

_SUMMARIZE = (
    "Tools are off for this reply. Summarize the conversation and your work so far, so that you can carry on from the "
    "summary alone: keep every fact, source and decision that matters, and say what is left to do."
)
_MAX_REMEDIES = 8
"""For one step. After that the defaults apply, whatever the policy would say."""


class Conversation:
    def __init__(self, scope: Scope, settings: Settings, messages: list[Message], reader: Sink | None = None) -> None:
        self._scope, self._settings, self._messages, self._reader = scope, settings, messages, reader
        self._transcript = Transcript(scope.shared.routes[settings.model], settings, messages)
        self._fallbacks = settings.fallbacks
        self._last: Usage | None = None
        self._was_cut_off = False
        self._asks = True
        self._warned_at = 0
        self.tape = messages if isinstance(messages, Tape) else None

    @property
    def is_over(self) -> bool:
        return self._scope.ending is not None

    def add(self, message: Message) -> None:
        self._messages.append(message)
        self._transcript.add(message)

    async def reply(self) -> Reply:
        scope = self._scope
        is_new, self._warned_at = scope.history.idle_steps != self._warned_at, scope.history.idle_steps
        if warning := self._asks and is_new and scope.chain.warning(scope.history):
            self._transcript.add(User(warning))
        if self.tape is not None and (reply := await self._replay(self.tape)):
            return reply
        if warning:
            scope.adapted("warned_of_loop", "one more step like the last would stop it")
        may_ask = {"money", "context"} if self._asks and (scope.shared.policy is not None or scope.sponsor) else set()
        self._fit = fit = self._next_fit(None, may_ask)
        remedies = 0
        while True:
            try:
                return self._accept(await persist(fit))
            except Short as short:
                if remedies >= _MAX_REMEDIES or not await self._remedy(short):
                    may_ask.discard(short.of)
            except ObserverError as error:
                if error.reply:  # it was paid for, so it counts among the findings
                    self._accept(error.reply)
                    if error.reply.tool_calls:
                        self.add(ToolResults(not_run(error.reply.tool_calls, "This call was not run.")))
                raise
            except (CallFailed, RunNotPermitted) as stop:
                if fit.delivered or not self._recover(stop, remedies):
                    raise
            remedies += 1
            self._fit = fit = self._next_fit(fit, may_ask)

    def _next_fit(self, earlier: Fit | None, may_ask: set[str]) -> Fit:
        fit = Fit(self._scope, self._transcript, self._last)
        fit.may_ask, fit.sparing = may_ask, not self._was_cut_off
        if self._reader or self._scope.shared.streams_text:
            fit.sink, fit.holder = self._on_chunk, self._reader or fit
        fit.kind = "structured" if self._settings.schema else "stream" if fit.sink else "text"
        if self.tape is not None:
            fit.record = partial(self._entries, self.tape)
        if earlier:
            fit.spent, fit.ending = earlier.spent, earlier.ending
            fit.failures = earlier.failures if earlier.route is fit.route else 0
        return fit

    def _entries(self, tape: Tape, reply: Reply) -> Sequence[Entry]:
        row, ending = self._fit.row, self._fit.ending
        assert row
        saved: dict[str, object] = {"reply": to_saved(reply), "items": reply.items, "request": self._transcript.mark}
        saved |= {"bound": (row.input_bound, row.output_limit), "ending": ending and (ending.code, ending.message)}
        return tape.entries("write-up" if ending else "reply", saved)

    async def _replay(self, tape: Tape) -> Reply | None:
        """The reply that this step has already paid for."""
        scope, recovery = self._scope, self._scope.shared.recovery
        if summary := tape.recall("summary"):
            scope.steps += 1
            self._restart_from(summary)
        has_more_money = recovery and recovery.extra and not scope.has_own_share
        if not (saved := tape.recall("reply") or (not has_more_money and tape.recall("write-up"))):
            return None
        reply = from_saved(saved["reply"])
        assert isinstance(reply, Reply)
        self._messages.append(reply)
        if saved["request"] == self._transcript.mark:  # the very same request, so its thinking and usage still hold
            reply.items = saved["items"]
            self._transcript.add_fresh(reply, *saved["bound"])
        else:
            self._transcript.add(reply)
        self._last, self._was_cut_off = reply.usage, reply.finish == "cut_off"
        scope.steps += 1
        scope.ending = scope.ending or (saved["ending"] and Refusal(*saved["ending"]))
        if self._reader and reply.text:
            await self._reader(Chunk(reply.text))
        return reply

    async def _on_chunk(self, chunk: Chunk) -> None:
        if chunk.text and (row := self._fit.row):
            if self._scope.shared.streams_text:
                self._scope.emit(events.TextDelta, call_id=row.call_id, text=chunk.text)
            if self._reader:
                self._fit.delivered = True
                await self._reader(chunk)

    def _accept(self, reply: Reply) -> Reply:
        fit = self._fit
        assert fit.row
        self._messages.append(reply)
        self._transcript.add_fresh(reply, fit.row.input_bound, fit.row.output_limit)
        self._last, self._was_cut_off = reply.usage, reply.finish == "cut_off"
        if fit.ending:
            self._scope.adapted("wrote_up", "its last affordable call was a write-up of its findings")
            self._scope.ending = self._scope.ending or fit.ending
        return reply

    def _recover(self, stop: Stopped, tries: int) -> bool:
        """Whether the call is worth making again, smaller or to another model."""
        transcript, size = self._transcript, self._transcript.request.size
        too_long = stop.reason == "context_window_exceeded" and tries < _MAX_REMEDIES
        if too_long and transcript.clip_results(size * 2 // 5, spare_the_old=False):
            shed = size - transcript.request.size
            self._scope.adapted("clipped_tool_results", f"by {shed:,} bytes, because the provider found it too long")
            return True
        if self._fallbacks and ((isinstance(stop, CallFailed) and not stop.is_refusal) or stop.reason == "retry_storm"):
            model, *self._fallbacks = self._fallbacks
            self._scope.retries = 0
            self._switch(model, "fell_back", f"after {stop.reason}")
            return True
        return False

    def _switch(self, model: Model, kind: str, why: str) -> None:
        old = self._transcript
        self._transcript = Transcript(self._scope.shared.routes[model], self._settings, old.shown)
        self._transcript.vary(old.variant)
        self._last = None
        self._scope.adapted(kind, f"from {old.route.name} to {self._transcript.route.name}, {why}")

    async def _remedy(self, short: Short) -> bool:
        """Ask the sponsor, then the policy. Whether anything changed."""
        scope, sponsor = self._scope, self._scope.sponsor
        lacking = short.needed - (scope.account.available or 0)
        progressing = bool(scope.history.turns) and not scope.history.idle_steps
        for_money = short.of == "money" and sponsor
        if for_money and progressing and for_money.rebalances and await for_money.rebalance(scope, lacking):
            return True
        match decision := await self._ask(short, progressing):
            case None:
                return False
            case Summarize():
                return await self._summarize(decision)
            case SwitchModel(model):
                if changes := scope.shared.routes[model] is not self._transcript.route:
                    self._switch(model, "switched_model", f"being short of {short.of}")
                return changes
            case SkipOptional():
                return bool(for_money and await for_money.skip_optional(scope, lacking))
            case TopUp(usd):
                return await _top_up(scope, to_pico(usd, "top-up"))
            case Wait():
                raise scope.refuse(scope.wait_for(self._shortfall(short, progressing)))
            case Stop():
                scope.adapted("stopped", f"the policy ended it, being short of {short.of}")
                full = Refusal("context_window_exceeded", f"The prompt of {scope.path} outgrew the context window.")
                raise scope.refuse(scope.short_of(short.needed, "carrying on") if short.of == "money" else full)
        raise SetupError(f"A policy returns a decision or None, not a {type(decision).__name__}.")

    async def _ask(self, short: Short, progressing: bool) -> object:
        run = self._scope.shared
        if run.policy is None:
            return None
        async with run.asking:
            return await off_loop(run.policy, self._shortfall(short, progressing))

    def _shortfall(self, short: Short, progressing: bool) -> Shortfall:
        scope = self._scope
        return Shortfall(
            of=short.of,
            run_id=scope.run_id,
            agent=scope.path,
            role=scope.role,
            model=self._transcript.route.name,
            step=scope.steps,
            input_tokens=self._transcript.request.likely,
            needed=to_usd(short.needed),
            left=scope.available,
            progressing=progressing,
            tried=tuple(dict.fromkeys(adaptation.kind for adaptation in scope.adaptations)),
        )

    async def _summarize(self, decision: Summarize) -> bool:
        old, settings = self._transcript, self._settings
        if len(old.shown) < 3:
            return False
        limit = decision.max_tokens or settings.max_tokens
        asked = replace(
            settings, schema=None, cache=False, max_tokens=limit, min_tokens=min(limit, settings.min_tokens)
        )
        side = Conversation(self._scope, asked, [])
        side._asks = False
        route = self._scope.shared.routes[decision.model] if decision.model else old.route
        side._transcript = Transcript(route, asked, old.shown)
        side._transcript.conclude(_SUMMARIZE)
        try:
            summary = await side.reply()
        except (CallFailed, RunNotPermitted):
            return False
        if summary.finish != "complete" or not summary.text.strip():
            return False
        if self.tape is not None:
            self.tape.record("summary", summary.text)
        self._restart_from(summary.text)
        sizes = f"from {old.request.size:,} to {self._transcript.request.size:,} bytes"
        self._scope.adapted("summarized", f"{sizes}, for {shown(to_pico(summary.cost))}")
        return True

    def _restart_from(self, summary: str) -> None:
        task = next(message for message in reversed(self._messages) if isinstance(message, User))
        notes = User(f"Your notes so far:\n{summary}")
        self._transcript, self._last = Transcript(self._transcript.route, self._settings, [task, notes]), None


async def _top_up(scope: Scope, amount: Pico) -> bool:
    run = scope.shared
    async with run.asking:
        if run.journal and (refusal := await run.journal.grow(amount)):
            scope.refuse(refusal)
            return False
        scope.account.add_funds(amount)
    scope.topped_up(amount)
    scope.adapted("topped_up", f"the application added {shown(amount)} to the budget")
    return amount > 0
