"""A workflow's configuration."""

from collections.abc import Sequence
from typing import Any, Generic

from earmark.agents.agent import Agent
from earmark.agents.errors import SetupError
from earmark.agents.messages import Message
from earmark.agents.result import OutputT
from earmark.agents.roles import Planner, Synthesizer, Worker
from earmark.orchestrator.budget.envelope import Envelope
from earmark.orchestrator.runtime.branch import Branch
from earmark.orchestrator.runtime.result import Result
from earmark.orchestrator.runtime.workflow.driver import WorkflowDriver
from earmark.orchestrator.runtime.workflow.local_executor import LocalExecutor
from earmark.orchestrator.runtime.workflow.team import Question, Team, check_funding


class Workflow(Generic[OutputT]):
    """Plan, work in parallel, then synthesize. It holds configuration only, so it serves any number of runs.

    Args:
        workers: One role, or several for the plan to choose from by name. The first is the default.
        rounds: How many times the planner may plan. After the first, it reviews the findings while money remains.
        synthesis_s: How much of a run's deadline is kept for synthesis; by default a quarter.
    """

    def __init__(
        self,
        planner: Planner,
        workers: Worker[Any] | Sequence[Worker[Any]],
        synthesizer: Synthesizer[OutputT],
        *,
        rounds: int = 1,
        synthesis_s: float | None = None,
    ) -> None:
        roles = list(workers) if isinstance(workers, Sequence) else [workers]
        if not (
            isinstance(planner, Planner)
            and isinstance(synthesizer, Synthesizer)
            and roles
            and all(isinstance(role, Worker) for role in roles)
        ):
            raise SetupError("A workflow takes instances: Workflow(Planner(model), Worker(model), Synthesizer(model)).")
        by_name = {role.name: role for role in roles}
        if len(by_name) < len(roles):
            raise SetupError("Two worker roles have the same name; give one of them name=....")
        if rounds < 1 or not (synthesis_s is None or synthesis_s > 0):
            raise SetupError("A workflow needs at least 1 round, and synthesis_s above zero.")
        planner = planner.replace(roles={name: role.description for name, role in by_name.items()})
        self.team = Team(planner, by_name, synthesizer, rounds, synthesis_s)

    @property
    def members(self) -> Sequence[Agent[Any]]:
        return self.team.members

    async def conduct(self, root: Branch, envelope: Envelope, messages: list[Message]) -> Result[OutputT]:
        question = Question.of(messages)
        funding, roles = (
            await check_funding(self.team, question, root, envelope),
            LocalExecutor(self.team, question, root.run_state.results),
        )
        return roles.conclude(root, await WorkflowDriver(root, envelope, funding, roles).run())
