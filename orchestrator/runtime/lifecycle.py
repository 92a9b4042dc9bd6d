"""Starting and ending a run, in one process and on Temporal alike."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from earmark.agents.agent import Agent
from earmark.agents.errors import RunNotPermitted, Stopped
from earmark.agents.result import OutputT
from earmark.agents.shield import to_completion
from earmark.guards import Refusal
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import optional_usd, to_usd
from earmark.orchestrator.ledger.rows import ROOT, parent_of
from earmark.orchestrator.runtime.result import Result
from earmark.orchestrator.runtime.resume import results
from earmark.orchestrator.runtime.resume.admission import admit
from earmark.orchestrator.runtime.resume.journal import Journal
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.state.run import RunState
from earmark.orchestrator.runtime.state.settings import RunSettings
from earmark.orchestrator.store import runs
from earmark.orchestrator.store.store import Store


async def admit_run(
    store: Store, settings: RunSettings, request: runs.RunRequest, holder: str | None = None
) -> tuple[runs.Admission, Journal]:
    """Hold the envelope against the tenant. A refusal is told to the listeners, and raised."""
    try:
        return await admit(store, request, holder, settings.deadline)
    except RunNotPermitted as refused:
        names: dict[str, Any] = {"run_id": settings.id, "tenant": settings.tenant, "feature": settings.feature}
        settings.tell(events.Refused(**names, agent=ROOT, reason=refused.reason, message=str(refused)))
        raise


@asynccontextmanager
async def running(run: RunState) -> AsyncIterator[BranchState]:
    """The run's root branch. Leaving the block settles what is in flight, and gives the rest back to the tenant."""
    root, account = BranchState.root(run), run.account
    budget = optional_usd(account.cap)
    root.emit(events.RunStarted, feature=run.settings.feature, budget=budget, spent=to_usd(account.spent))
    aborted_by = None
    try:
        yield root
    except BaseException as error:
        aborted_by = error.refusal if isinstance(error, Stopped) else None
        run.end_as("aborted", is_finished=run.is_finished)
        raise
    finally:
        await (to_completion(_end(root, aborted_by)) if run.journal else _end(root, aborted_by))


async def _end(root: BranchState, aborted_by: Refusal | None) -> None:
    run = root.run_state
    # A process that has only one branch of the run leaves the whole to another.
    journal = run.journal if run.journal and run.journal.claim.branch == runs.WHOLE_RUN else None
    if journal and run.status == "closed" and (unreplayed := journal.unreplayed):
        root.adapted("replies_not_replayed", f"{unreplayed} from before the run was resumed were not asked for again")
    try:
        await root.close()
        if journal:
            await journal.release(summary_of(run)._replace(aborted_by=aborted_by))
    finally:
        spent, assumed = to_usd(run.account.spent), to_usd(run.account.assumed)
        root.emit(events.RunEnded, status=run.status, spent=spent, assumed=assumed)


def record_result(run: RunState, result: Result[Any]) -> None:
    if run.journal and not run.is_finished:
        results.save_result(run.journal, result)
    run.end_as(result.status, is_finished=run.is_finished or results.is_finished(result))


def recorded_result(run: RunState, answerer: Agent[OutputT]) -> Result[OutputT]:
    """The result that is in the store. `answerer` is the agent whose type reads the answer."""
    journal, output, last = run.journal, None, ""
    assert journal
    status, text, messages, notes, unfunded = results.stored_result(journal)
    for path, earlier in journal.branches.items():
        if parent_of(path) == ROOT and earlier.role == answerer.role:
            run.set_result(last := path, agent := results.restore_agent(journal, path, answerer))
            output = agent.output if agent and status in ("complete", "partial") else None
    return run.result(status, output, text, messages, notes, unfunded, last=last)


def summary_of(run: RunState) -> runs.Summary:
    by_role = results.spend_by_role(run.results.values())
    return runs.Summary(run.status, run.is_finished, ",".join(sorted(run.ran_out)), **by_role)
