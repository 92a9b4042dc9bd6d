"""What passes between those who fund the work and those who do it. It holds figures and names, and never text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from earmark.orchestrator.budget.envelope import Needs, Split
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.runtime.state.branch import BranchState


@dataclass(slots=True)
class Funding:
    split: Split
    needs: Needs
    least: dict[str, Pico]
    """By worker role: a share that buys one call, and for a role with tools a second, to read their results."""
    rounds: int
    synthesis_s: float | None


@dataclass(slots=True)
class TaskState:
    """One task of a plan, and what has become of it."""

    number: int
    """From 1, across all the run's plans."""
    key: str = ""
    """A digest of the task."""
    role: str | None = None
    after: list[int] = field(default_factory=list)
    weight: int = 1000
    optional: bool = False
    path: str | None = None
    """Its worker's, once it is funded."""
    reason: str | None = None
    """How its worker ended, or why it never had one."""


@dataclass(slots=True)
class PlanOutcome:
    reason: str
    jobs: list[TaskState]
    """In the order that they are to be funded."""


@dataclass(slots=True)
class TaskList:
    plans: list[str] = field(default_factory=list)
    """The paths of the planners whose tasks were taken up, in order."""
    unplanned: bool = False
    """The first task is the whole task, because there was no plan."""
    jobs: list[TaskState] = field(default_factory=list)

    def showing(self, jobs: Sequence[TaskState]) -> "TaskList":
        return TaskList(self.plans, self.unplanned, list(jobs))


class Executor(Protocol):
    """Runs each role on the branch that was opened for it, closes the branch, and says how the role ended."""

    async def plan(self, branch: BranchState, task_list: TaskList, most: int) -> PlanOutcome: ...

    async def work(self, branch: BranchState, number: int, inputs: TaskList) -> str: ...

    async def synthesize(self, branch: BranchState, task_list: TaskList) -> str: ...
