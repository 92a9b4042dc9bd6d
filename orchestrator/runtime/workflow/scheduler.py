"""Funding a plan's tasks, in order, and passing on what workers return."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from earmark.agents.roles import WORKER
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico, shown
from earmark.orchestrator.runtime.resume.recovery import WAITING
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.state.lifetime import has_passed
from earmark.orchestrator.runtime.workflow.tasks import Executor, TaskList, TaskState

_SKIPPED = Refusal("skipped_optional", "An optional task was stopped, because its money was needed elsewhere.")


class _Ask(NamedTuple):
    worker: BranchState
    amount: Pico
    answer: "asyncio.Future[bool]"


class WorkerScheduler:
    """A task gets a whole share or waits for one. Money is never spread so thin that nobody can work."""

    def __init__(
        self,
        root: BranchState,
        task_list: TaskList,
        executor: Executor,
        least: Mapping[str, Pico],
        *,
        rebalances: bool,
    ) -> None:
        self.rebalances = rebalances
        self.deadline: float | None = None
        self.is_waiting = False
        """An agent waits for a person. What it returned is still its own, so nothing more is funded."""
        self._root, self._task_list, self._executor, self._least = root, task_list, executor, least
        self._queue: deque[TaskState] = deque()
        self._funded: dict[int, tuple[BranchState, asyncio.Event]] = {}
        self._working = 0
        self._asks: deque[_Ask] = deque()
        self._changed = asyncio.Event()
        self._skips_optional = False

    @property
    def obstacle(self) -> str | None:
        """Why no task can start now."""
        if self._root.stop_reason or has_passed(self.deadline):
            return self._root.interruption().code
        return WAITING if self.is_waiting else None

    async def run_tasks(self, jobs: Sequence[TaskState], share: Pico | None, at_once: int) -> None:
        """`share` is what a task of average weight gets."""
        self._task_list.jobs += sorted(jobs, key=lambda job: job.number)
        self._queue.extend(jobs)
        at_once = max(1, min(at_once, len(jobs), self._root.chain.limits.max_children - 1))
        weights = sum(job.weight for job in jobs[:at_once])
        async with asyncio.TaskGroup() as group:
            while self._queue:
                job, wanted = self._queue[0], None
                if share is not None:
                    wanted = max(share * at_once * job.weight // weights, min(share, self._least_for(job)))
                if branch := await self._fund(job, wanted, at_once):
                    job.path = branch.path
                    branch.end_by(self.deadline)
                    self._funded[job.number] = branch, asyncio.Event()
                    group.create_task(self._perform(job, branch))
                self._queue.popleft()

    async def _fund(self, job: TaskState, wanted: Pico | None, at_once: int) -> BranchState | None:
        root, name = self._root, f"worker-{job.number}"
        was_funded = root.remembers(name, job.key)
        while not (reason := self._why_not(job, was_funded)):
            available = root.account.available
            affordable = was_funded or wanted is None or available is None or wanted <= available
            if not self._funded and not affordable:  # nothing more will be returned
                if (available or 0) < min(self._least_for(job), wanted or 0):
                    reason = "unfunded"
                    root.run_state.note_ran_out([WORKER])
                    break
                wanted, affordable = available, True
            if affordable and len(self._funded) < at_once:
                return root.open(name, wanted, role=WORKER, key=job.key, top_up_source=self)
            self._changed.clear()
            await self._changed.wait()
        job.reason = reason
        return None

    def _why_not(self, job: TaskState, was_funded: bool) -> str | None:
        if (obstacle := self.obstacle) and not (was_funded and obstacle == WAITING):
            return obstacle
        if job.optional and self._skips_optional:
            return _SKIPPED.code
        return None if all(other.path for other in self._inputs(job)) else "input_missing"

    async def _perform(self, job: TaskState, branch: BranchState) -> None:
        inputs = self._inputs(job)
        for other in inputs:
            if funded := self._funded.get(other.number):
                await funded[1].wait()
            if other.reason == WAITING:
                branch.wait_for(None)
        self._working += 1
        try:
            job.reason = await self._executor.work(branch, job.number, self._task_list.showing(inputs))
            self.is_waiting |= job.reason == WAITING
        finally:
            self._working -= 1
            self._funded.pop(job.number)[1].set()
            self._changed.set()
            self._serve()

    def _inputs(self, job: TaskState) -> list[TaskState]:
        return [self._task_list.jobs[number - 1] for number in job.after]

    def _least_for(self, job: TaskState) -> Pico:
        return self._least[job.role] if job.role else next(iter(self._least.values()))

    async def rebalance(self, worker: BranchState, amount: Pico) -> bool:
        """Give a worker just enough for one more step, waiting while others may still return money."""
        available = self._root.account.available or 0
        if self._queue and (len(self._funded) > 1 or available >= self._least_for(self._queue[0])):
            return False  # tasks that have had nothing come first
        self._asks.append(ask := _Ask(worker, amount, asyncio.get_running_loop().create_future()))
        self._serve()
        try:
            return await ask.answer
        finally:
            if ask.answer.cancelled() and ask in self._asks:
                self._asks.remove(ask)

    def _serve(self) -> None:
        while self._asks:
            worker, amount, answer = self._asks[0]
            granted = amount <= (self._root.account.available or 0) and not self.is_waiting
            if not (granted or answer.done()) and self._working > len(self._asks):
                return
            self._asks.popleft()
            if not answer.done():
                if granted:
                    _top_up(worker, amount, "rebalanced", "that others returned")
                answer.set_result(granted)

    async def skip_optional(self, worker: BranchState, amount: Pico) -> bool:
        jobs = self._task_list.jobs
        skipped = {number: funded for number, funded in self._funded.items() if jobs[number - 1].optional}
        if any(branch is worker for branch, _ in skipped.values()) or not any(job.optional for job in jobs):
            return False
        self._skips_optional = True
        for branch, _ in skipped.values():
            branch.interrupt(_SKIPPED)
        for number, (_, done) in skipped.items():
            if self._funded.keys().isdisjoint(jobs[number - 1].after):  # else it may be waiting for this very worker
                await done.wait()
        if amount > (self._root.account.available or 0) or self.is_waiting:
            return False
        _top_up(worker, amount, _SKIPPED.code, "from optional tasks")
        return True


def _top_up(worker: BranchState, amount: Pico, kind: str, source: str) -> None:
    worker.top_up(amount)
    worker.adapted(kind, f"was given {shown(amount)} {source}")
