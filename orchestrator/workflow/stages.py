"""One run of a workflow: plan, work, review while money remains, synthesize."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from earmark.agents.agent import Agent
from earmark.agents.messages import Message, Reply, User
from earmark.agents.plan import Plan, Task
from earmark.agents.result import AgentResult
from earmark.agents.text import clip
from earmark.guards import Refusal
from earmark.orchestrator.budget.envelope import Envelope, affordable
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.runtime.branch import Branch
from earmark.orchestrator.runtime.result import Result, Status, conclude
from earmark.orchestrator.runtime.runner import describe, perform
from earmark.orchestrator.workflow.crew import Crew, Job
from earmark.orchestrator.workflow.estimate import trimmed
from earmark.orchestrator.workflow.team import Goal, Team, check_funding

_MAX_GAPS = 20
_TITLE_CHARS = 200


class Stages:
    def __init__(self, team: Team, root: Branch, envelope: Envelope, messages: list[Message]) -> None:
        *history, request = messages
        assert isinstance(request, User)
        self._team, self._root, self._envelope, self._goal = team, root, envelope, Goal(history, request)
        self._task, self._is_capped = request.text, envelope.cap is not None
        self._crew = Crew(root, self._work, rebalances=envelope.rebalance)
        self._notes: list[str] = []

    async def run(self) -> Result[Any]:
        root, team = self._root, self._team
        self._funding = await check_funding(team, self._goal, root, self._envelope)
        if root.ending:
            return self._conclude(None)
        reserve = root.open(
            "synthesizer", self._share(self._funding.split.reserve), role="synthesizer", is_reserve=True
        )
        if root.deadline is not None:
            time_left = root.deadline - asyncio.get_running_loop().time()
            self._crew.deadline = root.deadline - (team.synthesis_s or time_left / 4)
        await self._first_round()
        for _ in range(team.rounds - 1):
            if not await self._another_round():
                break
        return self._conclude(None if root.ending else await self._synthesize(reserve))

    async def _first_round(self) -> None:
        split, planner, plan = self._funding.split, self._team.planner, None
        if self._is_capped and not split.planner and self._funding.needs.planner:
            why = "The budget leaves no room for a plan"
        else:

            async def brief(_: Branch) -> list[Message]:
                return self._goal.prompt(planner.brief(self._task, split.workers))

            planned = await self._plan(split.planner, brief)
            plan = planned.output if planned.output and planned.output.tasks else None
            why = f"Planning failed ({planned.message.rstrip('.') or 'the plan had no tasks'})"
        if self._root.ending:
            return
        if plan is None:
            self._notes.append(f"{why}, so the whole task went to one worker.")
            plan = Plan(tasks=[Task.model_construct(task=self._task)])
            await self._carry_out(plan, self._root.account.available or 0, 1)
            return
        at_once = min(len(plan.tasks), split.workers)
        share = split.share if self._envelope.workers else split.share * split.workers // at_once
        await self._carry_out(plan, share, at_once)

    async def _another_round(self) -> bool:
        root, planner, (split, needs, _) = self._root, self._team.planner, self._funding
        left = root.account.available
        for_plan = max(needs.planner, min(split.planner, (left or 0) // 3))
        tasks = split.workers if left is None else affordable(left - for_plan, needs.worker, split.workers)
        if not tasks or self._crew.is_stopped or (left is not None and left < for_plan):
            return False

        def write(findings: Sequence[str]) -> list[Message]:
            return self._goal.prompt(planner.review(self._task, [*findings, *self._gaps()], tasks))

        planned = await self._plan(for_plan, lambda branch: trimmed(branch, planner, self._findings(), write))
        if not (plan := planned.output) or not plan.tasks:
            self._notes += [f"The review failed: {planned.message}"] if plan is None else []
            return False
        at_once = min(len(plan.tasks), tasks)
        share = (root.account.available or 0) // at_once
        await self._carry_out(plan, min(share, split.share) if self._envelope.workers else share, at_once)
        return True

    async def _plan(self, share: Pico, brief: Callable[[Branch], Awaitable[list[Message]]]) -> AgentResult[Plan]:
        branch = self._root.open("planner", self._share(share), role="planner")
        if (deadline := self._crew.deadline) is not None:  # a stalled planner must leave time for a worker
            branch.deadline = (asyncio.get_running_loop().time() + deadline) / 2
        return await _perform(branch, self._team.planner, brief(branch), self._task)

    async def _carry_out(self, plan: Plan, share: Pico, at_once: int) -> None:
        least, team = self._funding.least, self._team
        await self._crew.carry_out(plan, lambda task: least[team.worker(task).name], self._share(share), at_once)

    async def _work(self, job: Job, branch: Branch) -> AgentResult[Any]:
        worker = self._team.worker(job.task)

        def write(inputs: Sequence[str]) -> list[Message]:
            return self._goal.prompt(worker.brief(self._task, job.task.task, inputs))

        async def brief() -> list[Message]:
            inputs = [_finding(other) for other in job.inputs]
            return await trimmed(branch, worker, inputs, write) if inputs else write(())

        return await _perform(branch, worker, brief(), job.task.task)

    async def _synthesize(self, branch: Branch) -> AgentResult[Any]:
        synthesizer, gaps = self._team.synthesizer, self._gaps()
        if returned := self._root.account.available:
            branch.account.top_up(returned)
            branch.topped_up(returned)
        self._root.shared.retries = 0  # the workers' troubles must not cost synthesis its retries

        def write(findings: Sequence[str]) -> list[Message]:
            return self._goal.prompt(synthesizer.brief(self._task, findings, gaps), attached=False)

        return await _perform(branch, synthesizer, trimmed(branch, synthesizer, self._findings(), write), self._task)

    def _conclude(self, synthesis: AgentResult[Any] | None) -> Result[Any]:
        crew, status = self._crew, self._status(synthesis)
        if synthesis and status in ("complete", "partial"):
            output, text = synthesis.output, synthesis.text
            self._notes += [synthesis.message] if synthesis.message else []
        else:
            why = synthesis.message if synthesis else str(self._root.interruption())
            self._notes.append(f"No answer was written: {why}")
            draft = [f"## Unfinished answer\n{synthesis.text}"] if synthesis and synthesis.text else []
            text = "\n\n".join([*draft, *self._findings()])
            output = text if text and self._team.synthesizer.output_type is str else None
        messages = [*self._goal.history, self._goal.request, Reply(text)]
        return conclude(self._root, status, output, text, messages, self._notes, crew.unfunded)

    def _status(self, synthesis: AgentResult[Any] | None) -> Status:
        if synthesis is None or synthesis.error or not synthesis.text:
            return "findings_only" if self._findings() or (synthesis and synthesis.text) else "failed"
        done = {job for job in self._crew.jobs if job.result and job.result.completed}
        whole = synthesis.completed and done and all(job in done or job.task.optional for job in self._crew.jobs)
        return "complete" if whole else "partial"

    def _findings(self) -> list[str]:
        return [_finding(job) for job in self._crew.jobs if job.result and job.result.text]

    def _gaps(self) -> list[str]:
        stopped = [(job, job.result) for job in self._crew.jobs if job.result and not job.result.completed]
        gaps = [f"{_title(job.task.task)} (stopped early: {result.stop_reason})" for job, result in stopped]
        gaps += [f"{_title(task)} (not started: {reason})" for task, reason, _ in self._crew.unfunded]
        return gaps if len(gaps) <= _MAX_GAPS else [*gaps[:_MAX_GAPS], f"and {len(gaps) - _MAX_GAPS:,} more"]

    def _share(self, amount: Pico) -> Pico | None:
        return amount if self._is_capped else None


async def _perform(branch: Branch, agent: Agent[Any], brief: Awaitable[list[Message]], task: str) -> AgentResult[Any]:
    """A role whose `brief` method raises is stopped like any other, and takes nobody with it."""
    messages: list[Message] = []
    try:
        messages = await brief
    except Exception as error:
        branch.ending = branch.ending or Refusal("agent_error", describe(branch, error))
    return await perform(branch, agent, messages, task)


def _finding(job: Job) -> str:
    assert job.result
    return f"## {job.result.path}: {_title(job.task.task)}\n{job.result.report}"


def _title(task: str) -> str:
    return " ".join(clip(task, _TITLE_CHARS).split())
