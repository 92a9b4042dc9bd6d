"""The executor that briefs each role and runs it in this process, and puts the result together."""

from collections.abc import Mapping, Sequence
from typing import Any

from earmark.agents.agent import Agent
from earmark.agents.callbacks import FAULTS
from earmark.agents.messages import Message, Reply
from earmark.agents.plan import Plan, Task
from earmark.agents.result import COMPLETED, AgentResult, OutputT
from earmark.agents.roles import PLANNER, SYNTHESIZER
from earmark.agents.text import clip
from earmark.orchestrator.budget.envelope import Envelope
from earmark.orchestrator.ledger.rows import ROOT, parent_of
from earmark.orchestrator.runtime.agent_runner import agent_error, run_agent
from earmark.orchestrator.runtime.result import Result, Status, Unfunded
from earmark.orchestrator.runtime.resume.fingerprint import digest
from earmark.orchestrator.runtime.resume.recovery import WAITING
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.workflow.briefing import Briefing, Write, withheld_by
from earmark.orchestrator.runtime.workflow.driver import WorkflowDriver
from earmark.orchestrator.runtime.workflow.tasks import PlanOutcome, TaskList, TaskState
from earmark.orchestrator.runtime.workflow.team import Question, check_funding
from earmark.orchestrator.runtime.workflow.workflow import Workflow

_MAX_GAPS = 20
_TITLE_CHARS = 200


async def run_workflow(
    workflow: Workflow[OutputT], root: BranchState, envelope: Envelope, messages: list[Message]
) -> Result[OutputT]:
    question = Question.of(messages)
    funding = await check_funding(workflow, question, root, envelope)
    executor = LocalExecutor(workflow, question, root.run_state.results)
    return executor.result(root, await WorkflowDriver(root, envelope, funding, executor).run())


class LocalExecutor:
    def __init__(
        self, workflow: Workflow[Any], question: Question, results: Mapping[str, AgentResult[Any] | None]
    ) -> None:
        self._workflow, self._question, self._results, self._asked = workflow, question, results, question.request.text
        self._known: tuple[object, list[Task]] = (None, [])

    async def plan(self, branch: BranchState, task_list: TaskList, most: int) -> PlanOutcome:
        planner, done = self._workflow.planner, len(task_list.jobs)

        def write(findings: Sequence[str]) -> list[Message]:
            if done:
                return self._question.prompt(planner.review(self._asked, [*findings, *self._gaps(task_list)], most))
            return self._question.prompt(planner.brief(self._asked, most))

        result: AgentResult[Plan] = await _run_role(branch, planner, self._findings(task_list), write, self._asked)
        plan = result.output or Plan(tasks=[])
        return PlanOutcome(result.stop_reason, [_job(plan.tasks[index], done, index) for index in plan.order()])

    async def work(self, branch: BranchState, number: int, inputs: TaskList) -> str:
        task = self._tasks(inputs)[number - 1]
        worker = self._workflow.workers[task.role or next(iter(self._workflow.workers))]

        def write(reports: Sequence[str]) -> list[Message]:
            return self._question.prompt(worker.brief(self._asked, task.task, reports))

        return (await _run_role(branch, worker, self._findings(inputs, even_empty=True), write, task.task)).stop_reason

    async def synthesize(self, branch: BranchState, task_list: TaskList) -> str:
        synthesizer, gaps = self._workflow.synthesizer, self._gaps(task_list)

        def write(findings: Sequence[str]) -> list[Message]:
            return self._question.prompt(synthesizer.brief(self._asked, findings, gaps), attached=False)

        return (await _run_role(branch, synthesizer, self._findings(task_list), write, self._asked)).stop_reason

    def result(self, root: BranchState, task_list: TaskList) -> Result[Any]:
        synthesis, notes, tasks = self._results.get(SYNTHESIZER), self._notes(task_list), self._tasks(task_list)
        status = self._status(task_list, synthesis, can_wait=not root.stop_reason)
        withheld = withheld_by(synthesis) if synthesis else []
        if synthesis and status in ("complete", "partial"):
            output, text = synthesis.output, synthesis.text
            notes += [f"A guard refused the report of {path}, so the answer leaves it out." for path in withheld]
            notes += [synthesis.message] if synthesis.message else []
            notes += (
                [] if self._findings(task_list) else ["No worker found anything, so the answer rests on no findings."]
            )
        else:
            if status != "waiting":
                notes.append(f"No answer was written: {synthesis.message if synthesis else root.interruption()}")
            call = [f"## Unfinished answer\n{synthesis.text}"] if synthesis and synthesis.text else []
            text = "\n\n".join(
                [*call, *(text for path, text in self._findings(task_list).items() if path not in withheld)]
            )
            output = None
        left_out = [
            Unfunded(tasks[job.number - 1].task, job.reason or "", job.optional)
            for job in task_list.jobs
            if not job.path
        ]
        return root.run_state.result(
            status,
            output,
            text,
            [*self._question.history, self._question.request, Reply(text)],
            notes,
            left_out,
            last=SYNTHESIZER,
        )

    def _status(self, task_list: TaskList, synthesis: AgentResult[Any] | None, *, can_wait: bool) -> Status:
        last = [synthesis] if synthesis else [each for path, each in self._results.items() if parent_of(path) == ROOT]
        if can_wait and any(result and result.stop_reason == WAITING for result in last):
            return "waiting"
        if synthesis is None or synthesis.error or not synthesis.text:
            return "findings_only" if self._findings(task_list) or (synthesis and synthesis.text) else "failed"
        done = [job.reason == COMPLETED for job in task_list.jobs]
        needed = all(is_done or job.optional for job, is_done in zip(task_list.jobs, done, strict=True))
        return "complete" if synthesis.completed and any(done) and needed and not withheld_by(synthesis) else "partial"

    def _notes(self, task_list: TaskList) -> list[str]:
        planners = [result for result in self._results.values() if result and result.role == PLANNER]
        notes = [f"The review failed: {review.message}" for review in planners[1:] if review.output is None]
        if not task_list.unplanned:
            return notes
        why = "The budget leaves no room for a plan"
        if planners:
            why = f"Planning failed ({planners[0].message.rstrip('.') or 'the plan had no tasks that could be used'})"
        return [f"{why}, so the whole task went to one worker.", *notes]

    def _tasks(self, task_list: TaskList) -> list[Task]:
        if self._known[0] != (state := (task_list.unplanned, len(task_list.plans))):
            plans = [result.output for path in task_list.plans if (result := self._results[path])]
            whole = [Task.model_construct(task=self._asked)] if task_list.unplanned else []
            self._known = state, whole + [task for plan in plans if plan for task in plan.tasks]
        return self._known[1]

    def _title(self, task_list: TaskList, job: TaskState) -> str:
        return " ".join(clip(self._tasks(task_list)[job.number - 1].task, _TITLE_CHARS).split())

    def _findings(self, task_list: TaskList, *, even_empty: bool = False) -> dict[str, str]:
        """Each worker's report under its heading, by the worker's path."""
        ended = ((job, self._results.get(job.path or "")) for job in task_list.jobs)
        return {
            result.path: f"## {result.path}: {self._title(task_list, job)}\n{result.report}"
            for job, result in ended
            if result and (result.text or even_empty)
        }

    def _gaps(self, task_list: TaskList) -> list[str]:
        short = sorted((job for job in task_list.jobs if job.reason != COMPLETED), key=lambda job: not job.path)
        gaps = [
            f"{self._title(task_list, job)} ({'stopped early' if job.path else 'not started'}: {job.reason})"
            for job in short[:_MAX_GAPS]
        ]
        return [*gaps, f"and {len(short) - _MAX_GAPS:,} more"] if len(short) > _MAX_GAPS else gaps


def _job(task: Task, done: int, index: int) -> TaskState:
    after = [done + number for number in dict.fromkeys(task.after)]
    return TaskState(
        done + index + 1, digest(task.task), task.role, after, max(1, round(task.weight * 1000)), task.optional
    )


async def _run_role(
    branch: BranchState, agent: Agent[Any], reports: Mapping[str, str], write: Write, task: str
) -> AgentResult[Any]:
    """A role whose `brief` method raises is stopped like any other, and takes nobody with it."""
    briefing, messages = Briefing(branch, agent, reports, write), []
    try:
        messages = await briefing.messages()
    except FAULTS as error:
        branch.stop(agent_error(branch, error))
    return await run_agent(branch, agent, messages, task, briefing.without_refused)
