"""The prompt of a role that reads other agents' reports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from earmark.agents.agent import Agent
from earmark.agents.errors import GuardRefused
from earmark.agents.messages import Message, User
from earmark.agents.result import AgentResult
from earmark.orchestrator.runtime.agent_runner import settings_of
from earmark.orchestrator.runtime.attempt.guarding import check_guards
from earmark.orchestrator.runtime.attempt.quote import Quote
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.runtime.workflow.estimate import trimmed

Write: TypeAlias = Callable[[Sequence[str]], list[Message]]
"""Makes the prompt from the reports."""
_WITHHELD = "withheld_findings"


class Briefing:
    def __init__(self, branch: BranchState, agent: Agent[Any], reports: Mapping[str, str], write: Write) -> None:
        """`reports` are by the path of the agent that wrote each."""
        self._branch, self._agent, self._reports, self._write = branch, agent, dict(reports), write

    async def messages(self) -> list[Message]:
        if not self._reports:
            return self._write(())
        return await trimmed(self._branch, self._agent, list(self._reports.values()), self._write)

    async def without_refused(self) -> User | None:
        """The request without the reports that a guard refuses, unless the refusal was about something else."""
        if not self._reports or await self._is_refused(()):
            return None
        refused = [path for path, report in self._reports.items() if await self._is_refused([report])]
        for path in refused:
            self._reports[path] = f"## {path}\n[Withheld: a guard refused this report.]"
            self._branch.adapted(_WITHHELD, f"of {path}")
        request = (await self.messages())[-1]
        return request if refused and isinstance(request, User) else None

    async def _is_refused(self, reports: Sequence[str]) -> bool:
        settings = settings_of(self._branch, self._agent)
        transcript = Transcript(self._branch.settings.routes[settings.model], settings, self._write(reports))
        try:
            await check_guards(self._branch, "count", transcript.route.name, Quote(), transcript.request)
        except GuardRefused:
            return True
        return False


def withheld_by(reader: AgentResult[Any]) -> list[str]:
    """The paths of the agents whose reports were kept from `reader`."""
    return [each.detail.removeprefix("of ") for each in reader.adaptations if each.kind == _WITHHELD]
