"""Putting a proposed call before the guards."""

from earmark.agents.errors import GuardRefused
from earmark.guards import Call, Refusal
from earmark.guards.call import Kind
from earmark.guards.chain import GuardFailed
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.wire.request import Request


async def check_guards(
    state: BranchState,
    kind: Kind,
    model: str,
    quote: Quote,
    request: Request | None = None,
    attempt: int = 0,
    *,
    is_write_up: bool = False,
) -> None:
    """Raises `RunNotPermitted` unless every guard agrees."""
    state.check_open()
    run, history, chain, left = state.run_state, state.history, state.chain, state.account.available
    own, whole = (left, run.account.remaining) if state.has_own_share else (None, left)
    call = Call(
        agent=state.path,
        parent=state.parent.path if state.parent else None,
        role=state.role,
        run_id=state.settings.id,
        tenant=state.settings.tenant,
        feature=state.settings.feature,
        kind=kind,
        model=model,
        effort=request.billing.effort if request else None,
        prompt=request.prompt if request and chain.custom else "",  # no built-in guard reads it
        input_bound=quote.input_bound,
        output_limit=quote.limit,
        worst_case=to_usd(quote.hold),
        unpriced=quote.unpriced,
        step=state.steps - (kind in ("tool", "embedding") and state.steps > 0),  # they are part of the last step
        attempt=attempt,
        retries=state.retries,
        run_retries=run.retries,
        agent_remaining=None if own is None else to_usd(own),
        workflow_remaining=None if whole is None else to_usd(whole),
        turns=history.turns,
        idle_steps=history.idle_steps,
        progress=history.progress,
        is_write_up=is_write_up,
    )
    if refusal := chain.check_built_in(call):
        raise state.refuse(refusal)
    try:
        refusal = await chain.check_custom(call) if chain.custom else None
    except GuardFailed as error:
        raise state.refuse(Refusal("guard_failed", str(error)), GuardRefused) from error.__cause__
    if refusal:
        raise state.refuse(refusal, GuardRefused)
