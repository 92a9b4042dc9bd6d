"""Putting a proposed call before the guards."""

from typing import NamedTuple

from earmark.agents.errors import GuardRefused
from earmark.guards import Call, Refusal
from earmark.guards.call import Kind
from earmark.guards.chain import GuardFailed
from earmark.orchestrator.budget.money import Pico, to_usd
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.wire.request import Request


class Quote(NamedTuple):
    """The most that a call can use, and cost."""

    hold: Pico = 0
    input_bound: int = 0
    limit: int = 0
    per_input: Pico = 0
    per_output: Pico = 0
    declared: bool = False
    unpriced: Refusal | None = None

    def at(self, limit: int) -> "Quote":
        """The same call with another output limit. A declared ceiling is held whatever the limit."""
        hold = self.hold if self.declared else self.hold + (limit - self.limit) * self.per_output
        return self._replace(hold=hold, limit=limit)

    def output_within(self, money: Pico) -> int:
        """The highest output limit that `money` covers; below zero if it doesn't cover the input."""
        if self.declared or not self.per_output:
            return self.limit if self.hold <= money else -1
        return self.limit + (money - self.hold) // self.per_output


async def check_guards(
    state: BranchState, kind: Kind, model: str, quote: Quote, request: Request | None = None, attempt: int = 0
) -> None:
    """Raises `RunNotPermitted` unless every guard agrees."""
    state.check_open()
    run, history, chain, left = state.run_state, state.history, state.chain, state.account.available
    own, whole = (left, run.account.remaining) if state.has_own_share else (None, left)
    call = Call(
        state.path,
        state.parent.path if state.parent else None,
        state.role,
        run.id,
        run.tenant,
        run.feature,
        kind,
        model,
        request.billing.effort if request else None,
        request.prompt if request and chain.custom else "",  # no built-in guard reads it
        quote.input_bound,
        quote.limit,
        to_usd(quote.hold),
        quote.unpriced,
        state.steps - (kind == "tool" and state.steps > 0),  # a tool belongs to the step that asked for it
        attempt,
        state.retries,
        run.retries,
        None if own is None else to_usd(own),
        None if whole is None else to_usd(whole),
        history.turns,
        history.idle_steps,
        history.progress,
    )
    if refusal := chain.check_built_in(call):
        raise state.refuse(refusal)
    try:
        refusal = await chain.check_custom(call) if chain.custom else None
    except GuardFailed as error:
        raise state.refuse(Refusal("guard_failed", str(error)), GuardRefused) from error.__cause__
    if refusal:
        raise state.refuse(refusal, GuardRefused)
