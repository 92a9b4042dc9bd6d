"""The order and the funding of a run: plan, work, review while money remains, synthesize."""

import asyncio

from earmark.agents.roles import PLANNER, SYNTHESIZER
from earmark.orchestrator.budget.envelope import Envelope, affordable
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.runtime.resume.recovery import WAITING
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.state.lifetime import now
from earmark.orchestrator.runtime.workflow.scheduler import WorkerScheduler
from earmark.orchestrator.runtime.workflow.tasks import Executor, Funding, PlanOutcome, TaskList, TaskState


class WorkflowDriver:
    """It does no I/O of its own, so the same decisions are taken in one process and across many."""

    def __init__(self, root: BranchState, envelope: Envelope, funding: Funding, executor: Executor) -> None:
        self._root, self._envelope, self._funding, self._executor = root, envelope, funding, executor
        self.task_list = TaskList()
        self._scheduler = WorkerScheduler(root, self.task_list, executor, funding.least, rebalances=envelope.rebalance)

    async def run(self) -> TaskList:
        root, funding, scheduler = self._root, self._funding, self._scheduler
        if root.stop_reason:
            return self.task_list
        left = root.account.available
        reserve = root.open(
            SYNTHESIZER, None if left is None else min(funding.split.reserve, left), role=SYNTHESIZER, is_reserve=True
        )
        if root.deadline is not None:
            time_left = root.deadline - asyncio.get_running_loop().time()
            scheduler.deadline = root.deadline - (funding.synthesis_s or time_left / 4)
        await self._first_round()
        for _ in range(funding.rounds - 1):
            if scheduler.obstacle or not await self._another_round():
                break
        if not (root.stop_reason or scheduler.is_waiting):
            if returned := root.account.available:
                reserve.top_up(returned)
            # The workers' troubles must not cost synthesis its retries.
            root.run_state.count_retries(-root.run_state.retries)
            await self._executor.synthesize(reserve, self.task_list)
        return self.task_list

    async def _first_round(self) -> None:
        split, jobs = self._funding.split, []
        if self._envelope.cap is None or split.planner or not self._funding.needs.planner:
            jobs = (await self._plan(split.planner, split.workers)).jobs
        if jobs:
            at_once = min(len(jobs), split.workers)
            share = split.share if self._envelope.workers else split.share * split.workers // at_once
            await self._scheduler.run_tasks(jobs, self._share(share), at_once)
        elif not (self._root.stop_reason or self._scheduler.is_waiting):
            self.task_list.unplanned = True
            await self._scheduler.run_tasks([TaskState(1)], self._root.account.available, 1)

    async def _another_round(self) -> bool:
        root, split, needs = self._root, self._funding.split, self._funding.needs
        left = root.account.available
        for_plan = max(needs.planner, min(split.planner, (left or 0) // 3))
        most = split.workers if left is None else affordable(left - for_plan, needs.worker, split.workers)
        if not (root.remembers(PLANNER) or (most and (left is None or for_plan <= left))):
            return False
        if not (jobs := (await self._plan(for_plan, most or 1)).jobs):
            return False
        at_once = min(len(jobs), most or split.workers)
        share = (root.account.available or 0) // at_once
        await self._scheduler.run_tasks(
            jobs, self._share(min(share, split.share) if self._envelope.workers else share), at_once
        )
        return True

    async def _plan(self, share: Pico, most: int) -> PlanOutcome:
        root, left = self._root, self._root.account.available
        branch = root.open(PLANNER, None if left is None else min(share, left), role=PLANNER)
        if (deadline := self._scheduler.deadline) is not None:  # a stalled planner must leave time for a worker
            branch.end_by((now() + deadline) / 2)
        planned = await self._executor.plan(branch, self.task_list, most)
        self.task_list.plans += [branch.path] if planned.jobs else []
        self._scheduler.is_waiting |= planned.reason == WAITING
        return planned

    def _share(self, amount: Pico) -> Pico | None:
        return None if self._envelope.cap is None else amount
