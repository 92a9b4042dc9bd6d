"""What a tool may know of the run that called it."""

from decimal import Decimal
from typing import Any, Generic

from typing_extensions import TypeVar

from earmark.agents.events import ProgressReported
from earmark.agents.host import Branch, Workable
from earmark.agents.result import AgentResult, OutputT
from earmark.guards import Progress
from earmark.guards.amounts import EXACT, Amount

DepsT = TypeVar("DepsT", default=Any)


class Context(Generic[DepsT]):
    """Given to a tool parameter that has this type. The model never sees it."""

    __slots__ = ("_branch", "_calls", "_funds", "_occasion", "cut_short", "reported")

    def __init__(
        self, branch: Branch, occasion: tuple[object, ...] = (), calls: int = 1, funds: Decimal | None = None
    ) -> None:
        self._branch, self._occasion, self._calls, self._funds = branch, occasion, calls, funds
        self.reported = Progress.NONE
        self.cut_short: list[str] = []
        """The reports of helpers that were interrupted along with the tool."""

    @property
    def deps(self) -> DepsT:
        """What the application passed as `deps=`."""
        deps: DepsT = self._branch.deps
        return deps

    @property
    def agent(self) -> str:
        return self._branch.path

    @property
    def run_id(self) -> str:
        return self._branch.run_id

    @property
    def tenant(self) -> str | None:
        return self._branch.tenant

    @property
    def idempotency_key(self) -> str:
        """Names this tool call and no other. If a crash makes the call run again, the key is the same."""
        return self._branch.unique_key(*self._occasion)

    @property
    def remaining(self) -> Decimal | None:
        """What the calling agent has left; None in a run with no cap."""
        return self._branch.available

    def report(self, progress: Progress, note: str = "") -> None:
        """Tell the loop guards that something moved, even if the result looks like an earlier one."""
        self.reported |= progress
        self._branch.emit(ProgressReported, progress=progress, note=note)

    async def spawn(self, agent: Workable[OutputT], task: str, *, usd: Amount | None = None) -> AgentResult[OutputT]:
        """Run a helper on part of the caller's share. What it doesn't spend comes back.

        Without `usd`, the caller and each tool call of this turn get equal parts, so the caller can still answer.
        """
        if usd is None and (left := self.remaining) is not None:
            usd = min(left, EXACT.divide(left if self._funds is None else self._funds, self._calls + 1))
        return await self._branch.spawn(agent, task, usd, self.cut_short)

    def client(self, provider: str) -> Any:
        """A stock SDK client whose requests are paid from the caller's share."""
        return self._branch.client(provider)
