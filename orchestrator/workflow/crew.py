"""Funding a plan's tasks, in order, and passing on what workers return."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from earmark.agents.plan import Plan, Task
from earmark.agents.result import AgentResult
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico, shown
from earmark.orchestrator.runtime.branch import Branch
from earmark.orchestrator.runtime.result import Unfunded
from earmark.orchestrator.runtime.scope import Scope, has_passed

_SKIPPED = Refusal("skipped_optional", "It was optional, and its money was needed elsewhere.")


@dataclass(slots=True, eq=False)
class Job:
    number: int
    task: Task
    least: Pico
    """The smallest share that is of use to it."""
    inputs: Sequence["Job"] = ()
    branch: Branch | None = None
    result: AgentResult[Any] | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class _Ask(NamedTuple):
    worker: Scope
    amount: Pico
    answer: "asyncio.Future[bool]"


class Crew:
    """A task gets a whole share or waits for one. Money is never spread so thin that nobody can work."""

    def __init__(
        self, root: Branch, work: Callable[[Job, Branch], Awaitable[AgentResult[Any]]], *, rebalances: bool
    ) -> None:
        self.jobs: list[Job] = []
        self.unfunded: list[Unfunded] = []
        self.rebalances = rebalances
        self.deadline: float | None = None
        self._root, self._work = root, work
        self._queue: deque[Job] = deque()
        self._funded: dict[Job, None] = {}
        self._working = 0
        self._asks: deque[_Ask] = deque()
        self._changed = asyncio.Event()
        self._skips_optional = False

    async def carry_out(self, plan: Plan, least: Callable[[Task], Pico], share: Pico | None, at_once: int) -> None:
        """`share` is what a task of average weight gets."""
        jobs = [Job(len(self.jobs) + number, task, least(task)) for number, task in enumerate(plan.tasks, 1)]
        for job in jobs:
            job.inputs = [jobs[number - 1] for number in dict.fromkeys(job.task.after)]
        self.jobs += jobs
        self._queue.extend(jobs[index] for index in plan.order())
        at_once = max(1, min(at_once, len(jobs), self._root.chain.limits.max_children - 1))
        weights = sum(_weight(job) for job, _ in zip(self._queue, range(at_once), strict=False))
        async with asyncio.TaskGroup() as group:
            while self._queue:
                job, wanted = self._queue[0], None
                if share is not None:
                    wanted = max(share * at_once * _weight(job) // weights, min(share, job.least))
                if branch := await self._fund(job, wanted, at_once):
                    job.branch, branch.sponsor, branch.deadline = branch, self, self.deadline
                    self._funded[job] = None
                    group.create_task(self._perform(job, branch))
                self._queue.popleft()

    async def _fund(self, job: Job, wanted: Pico | None, at_once: int) -> Branch | None:
        root = self._root
        while not (reason := self._obstacle(job)):
            available = root.account.available
            affordable = wanted is None or available is None or wanted <= available
            if not self._funded and not affordable:  # nothing more will be returned
                if (available or 0) < min(job.least, wanted or 0):
                    reason = "unfunded"
                    break
                wanted, affordable = available, True
            if affordable and len(self._funded) < at_once:
                return root.open(f"worker-{job.number}", wanted, role="worker")
            self._changed.clear()
            await self._changed.wait()
        self.unfunded.append(Unfunded(job.task.task, reason, job.task.optional))
        return None

    @property
    def is_stopped(self) -> bool:
        return self._root.ending is not None or has_passed(self.deadline)

    def _obstacle(self, job: Job) -> str | None:
        if self.is_stopped:
            return self._root.interruption().code
        if job.task.optional and self._skips_optional:
            return "skipped_optional"
        return None if all(other.branch for other in job.inputs) else "input_missing"

    async def _perform(self, job: Job, branch: Branch) -> None:
        for other in job.inputs:
            await other.done.wait()
        self._working += 1
        try:
            job.result = await self._work(job, branch)
        finally:
            self._working -= 1
            del self._funded[job]
            job.done.set()
            self._changed.set()
            self._serve()

    async def rebalance(self, worker: Scope, amount: Pico) -> bool:
        """Give a worker just enough for one more step, waiting while others may still return money."""
        if self._queue and (len(self._funded) > 1 or (self._root.account.available or 0) >= self._queue[0].least):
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
            granted = amount <= (self._root.account.available or 0)
            if not (granted or answer.done()) and self._working > len(self._asks):
                return
            self._asks.popleft()
            if not answer.done():
                if granted:
                    _top_up(worker, amount, "rebalanced", "that others returned")
                answer.set_result(granted)

    async def skip_optional(self, worker: Scope, amount: Pico) -> bool:
        if any(job.branch is worker and job.task.optional for job in self._funded):
            return False
        skipped = [job for job in self._funded if job.task.optional and job.branch]
        if not (skipped or self._skips_optional or any(job.task.optional for job in self._queue)):
            return False
        self._skips_optional = True
        for job in skipped:
            assert job.branch
            job.branch.end(_SKIPPED)
        for job in skipped:
            if all(other.done.is_set() for other in job.inputs):  # else it may be waiting for this very worker
                await job.done.wait()
        if amount > (self._root.account.available or 0):
            return False
        _top_up(worker, amount, "skipped_optional", "from optional tasks")
        return True


def _weight(job: Job) -> int:
    return max(1, round(job.task.weight * 1000))


def _top_up(worker: Scope, amount: Pico, kind: str, source: str) -> None:
    worker.account.top_up(amount)
    worker.topped_up(amount)
    worker.adapted(kind, f"was given {shown(amount)} {source}")
