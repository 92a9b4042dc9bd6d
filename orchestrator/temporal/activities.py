"""What a worker process does for Temporal. A refusal is part of an activity's result; only a fault is retried."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from earmark.agents.errors import RunNotPermitted, SetupError
from earmark.agents.result import Adaptation
from earmark.agents.saving import from_saved
from earmark.agents.shield import to_completion
from earmark.guards import Limits, Refusal
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.ledger.rows import ROOT, parent_of
from earmark.orchestrator.runtime import records
from earmark.orchestrator.runtime.branch import Branch
from earmark.orchestrator.runtime.resume import fingerprint
from earmark.orchestrator.runtime.resume.journal import Journal
from earmark.orchestrator.runtime.resume.recovery import WAITING
from earmark.orchestrator.runtime.runtime import Runtime
from earmark.orchestrator.runtime.state.branch import CANCELLED
from earmark.orchestrator.runtime.workflow import Workflow
from earmark.orchestrator.runtime.workflow.local_executor import LocalExecutor
from earmark.orchestrator.runtime.workflow.team import Question, check_funding
from earmark.orchestrator.store import journal as stored
from earmark.orchestrator.store import runs
from earmark.orchestrator.store.database import Database, StoreUnavailable
from earmark.orchestrator.store.store import Store
from earmark.orchestrator.temporal import rules
from earmark.orchestrator.temporal.coordinator_requests import Asks
from earmark.orchestrator.temporal.payloads import Assignment, Ending, Order, Report, Start, pack, unpack

P = TypeVar("P")

_CHANGED = Refusal("workflow_changed", "A worker has another version of the workflow than the run was submitted with.")
_TRIES_WITHOUT_STORE = 10
_MAX_TASKS = 10_000
"""More would not fit in one of Temporal's payloads."""
_RUNS_REMEMBERED = 64
"""Their plans are read once by each process, or a run's cost would grow with the square of its width."""
_MOVED = Refusal("cancelled", "Its worker process is shutting down.")


class TryElsewhere(Exception):
    """Fails this attempt, so that Temporal gives the branch to a process that can go on with it."""


def _activity(name: str, kind: type[P], work: Callable[[P], Awaitable[object]]) -> Callable[..., Any]:
    @activity.defn(name=f"earmark.{name}")
    async def run(packed: dict[str, Any]) -> dict[str, Any] | None:
        try:
            result = await work(unpack(kind, packed))
        except Exception as error:  # its message may quote a prompt, and would be kept in Temporal's history
            fault = type(error).__name__
        else:
            return None if result is None else pack(result)
        raise ApplicationError(f"The activity raised {fault}.", type=fault)

    return run


class Activities:
    def __init__(self, runtime: Runtime, store: Store, workflow: Workflow[Any], deps: Any) -> None:
        self._runtime, self._store, self._team, self._deps = runtime, store, workflow.team, deps
        self._plans: Callable[[str], dict[str, Any]] = lru_cache(_RUNS_REMEMBERED)(lambda token: {})
        self.roles = [_activity("perform", Assignment, self._perform)]
        self.bookkeeping = [
            _activity("prepare", Order, self._prepare),
            _activity("renew", Order, self._renew),
            _activity("evict", Assignment, self._evict),
            _activity("conclude", Ending, self._conclude),
        ]

    async def _prepare(self, order: Order) -> Start:
        async def fund(root: Branch, journal: Journal, question: Question) -> Start:
            self._check_unchanged(order, question)
            funding = await check_funding(self._team, question, root, order.as_envelope())
            earlier = [each for path, each in journal.branches.items() if parent_of(path) == ROOT]
            return Start(funding, None, root.chain.limits.max_children, root.account.spent, earlier)

        return await self._on_whole_run(order, fund)

    async def _renew(self, order: Order) -> None:
        await self._apply(order, partial(rules.keep_held, lease=self._store._backend.lease, order=order))

    async def _on_whole_run(self, order: Order, work: Callable[[Branch, Journal, Question], Awaitable[Start]]) -> Start:
        """Trouble with the store is retried. Any other would come again, so it ends the run and frees its envelope."""
        claim = order.application.claim
        await self._renew(order)
        saved, past = await self._apply(
            order, lambda db, _: (rules.question(db, claim), stored.load(db, claim.run, claim.tenant))
        )
        journal = Journal(self._store, claim, past)
        try:
            return await work(self._root(order, journal, order.cap), journal, Question.of(list(map(from_saved, saved))))
        except StoreUnavailable:
            raise
        except (RunNotPermitted, SetupError) as error:
            refusal = (getattr(error, "reason", "setup_error"), str(error))
        except Exception as error:
            refusal = (
                "setup_error",
                f"The workflow raised {type(error).__name__} on a worker; check its roles and deps.",
            )
        await journal.release(runs.Summary("aborted"))
        return Start(refusal=refusal)

    async def _perform(self, assignment: Assignment) -> Report:
        beating = asyncio.create_task(_beat(assignment.order.heartbeat_s / 4))
        try:
            if (journal := await self._take(assignment)) is None:
                return Report(runs.LOST.code)
            try:
                return await self._act(assignment, journal)
            finally:
                await to_completion(self._let_go(assignment.order, journal))
        finally:
            beating.cancel()

    async def _act(self, assignment: Assignment, journal: Journal) -> Report:
        order, task_list, claim = assignment.order, assignment.task_list, journal.claim
        plans = self._plans(order.application.claim.token)
        paths = [
            *(path for path in task_list.plans if path not in plans),
            *(job.path for job in task_list.jobs if job.path),
        ]
        saved, past = await self._apply(
            order, lambda db, _: (rules.question(db, claim), rules.others(db, claim, paths))
        )
        question = Question.of(list(map(from_saved, saved)))
        root = self._root(order, journal, assignment.share, assignment.extra)
        try:
            self._check_unchanged(order, question)
        except RunNotPermitted as changed:
            return Report(changed.reason, root.account.spent)
        root.run_state.whole_cap = assignment.cap
        results = plans | self._results(Journal(self._store, claim, past))
        plans.update({path: results[path] for path in task_list.plans})
        asks, roles = Asks(root.run_state, journal, assignment), LocalExecutor(self._team, question, results)
        root.emit(events.RunStarted, feature=root.feature, budget=root.share, spent=root.spent)
        branch = _branch(root, journal, assignment)
        asks.intercept()
        branch.top_up_source = asks if assignment.role == "worker" else None
        try:
            report = await _until_stopped(branch, _play(roles, branch, assignment))
        finally:
            root.emit(events.RunEnded, status="closed", spent=root.spent, assumed=root.assumed)
        if report.reason in (runs.LOST.code, "store_unavailable") and activity.info().attempt < _TRIES_WITHOUT_STORE:
            raise TryElsewhere
        ask = asks.close()
        report.spent, report.ask = branch.account.spent, ask if report.reason == WAITING else None
        return report

    async def _evict(self, assignment: Assignment) -> Report:
        """Take a branch from an activity that never reported, and say what it has cost."""
        if (journal := await self._take(assignment)) is None:
            return Report(runs.LOST.code, assignment.share)
        await self._let_go(assignment.order, journal)
        return Report("evicted", sum(row.charge for row in journal.rows))

    async def _conclude(self, ending: Ending) -> Start:
        async def conclude(root: Branch, journal: Journal, question: Question) -> Start:
            root.stop_reason, run = Refusal(*ending.why) if ending.why else None, root.run_state
            run.results, run.ran_out = self._results(journal), set(ending.ran_out)
            if not root.stop_reason and not run.results.get("synthesizer"):
                root.stop_reason = Refusal("agent_error", "No worker process ran the synthesizer in time.")
            result = LocalExecutor(self._team, question, run.results).conclude(root, ending.task_list)
            records.save_result(journal, result)
            run.is_finished = records.is_finished(result)
            summary = records.summarize(root, result.status)
            await self._apply(ending.order, partial(runs.release, claim=journal.claim, summary=summary))
            return Start()

        return await self._on_whole_run(ending.order, conclude)

    async def _take(self, assignment: Assignment) -> Journal | None:
        """Attempts are ordered by the server's clock, so one that wakes up late can't take the branch back."""
        order, epoch = assignment.order, int(activity.info().current_attempt_scheduled_time.timestamp() * 1e6)
        claim = order.application.claim._replace(token=secrets.token_hex(12), branch=assignment.path)
        past = await self._apply(
            order, partial(rules.take, lease=self._store._backend.lease, order=order, claim=claim, epoch=epoch)
        )
        return None if past is None else Journal(self._store, claim, past)

    async def _let_go(self, order: Order, journal: Journal) -> None:
        """Writes land in order, so once this has, the coordinator may rely on all that the branch wrote."""
        await self._apply(order, partial(runs.release, claim=journal.claim, summary=None))

    async def _apply(self, order: Order, rule: Callable[[Database, float], P]) -> P:
        claim = order.application.claim
        return await self._store._backend.apply(rule, claim.tenant, claim.run)

    def _root(self, order: Order, journal: Journal, cap: Pico | None, extra: Pico = 0) -> Branch:
        claim, feature = order.application[:2]
        names: Any = {"run_id": claim.run, "tenant": claim.tenant or None, "feature": feature or None}
        run = self._runtime.new_run(cap, names | {"deps": self._deps, "limits": Limits(**order.limits)})
        records.resume(run, journal, cap, extra)
        return Branch(run, run.account, run.chain(run.limits))

    def _results(self, journal: Journal) -> dict[str, Any]:
        """With plans and the answer read as their types."""
        readers = {"planner": self._team.planner, "synthesizer": self._team.synthesizer}
        return {
            path: records.restore_agent(journal, path, readers.get(earlier.role) if parent_of(path) == ROOT else None)
            for path, earlier in journal.branches.items()
        }

    def _check_unchanged(self, order: Order, question: Question) -> None:
        if (
            fingerprint.of_run(self._team.members, [*question.history, question.request])
            != order.application.fingerprint
        ):
            raise RunNotPermitted(_CHANGED)


def _branch(root: Branch, journal: Journal, assignment: Assignment) -> Branch:
    earlier, share = journal.branches.get(assignment.path), assignment.share
    if earlier and share is not None:
        share = max(share, earlier.spent)
    branch = root.attach(assignment.path, share, assignment.role, assignment.key, earlier, assignment.opened)
    news = [Adaptation(branch.path, *each) for each in assignment.adapted]
    if activity.info().attempt == 1 or branch.adaptations[-len(news) :] != news:
        branch.adaptations += news
    if assignment.deadline is not None:
        branch.deadline = asyncio.get_running_loop().time() + assignment.deadline - time.time()
    return branch


async def _play(roles: LocalExecutor, branch: Branch, assignment: Assignment) -> Report:
    if assignment.role == "planner":
        planned = await roles.plan(branch, assignment.task_list, assignment.number)
        return Report(planned.reason, jobs=planned.jobs if len(planned.jobs) <= _MAX_TASKS else [])
    if assignment.role == "worker":
        return Report(await roles.work(branch, assignment.number, assignment.task_list))
    return Report(await roles.synthesize(branch, assignment.task_list))


async def _until_stopped(branch: Branch, role: Coroutine[Any, Any, Report]) -> Report:
    """A cancelled role still reports. One whose process is shutting down finishes its call, and moves to another."""
    work, shutdown = asyncio.create_task(role), asyncio.create_task(activity.wait_for_worker_shutdown())
    try:
        await asyncio.wait([work, shutdown], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            branch.stop_reason = branch.stop_reason or _MOVED
            await asyncio.wait([work])
    except asyncio.CancelledError:
        branch.interrupt(CANCELLED)
        await to_completion(asyncio.wait([work]))
        if not ((details := activity.cancellation_details()) and details.cancel_requested):
            raise
    finally:
        shutdown.cancel()
    if branch.stop_reason is _MOVED:
        raise TryElsewhere
    return work.result()


async def _beat(every_s: float) -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(min(every_s, 1))
