"""What an agent hands back, whether it finished or was stopped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Generic, NamedTuple

from typing_extensions import TypeVar

from earmark.agents.messages import Message

OutputT = TypeVar("OutputT", default=str)

COMPLETED = "completed"


class Adaptation(NamedTuple):
    """One change that was made to fit the work to the money or the context window."""

    agent: str
    kind: str
    detail: str


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentResult(Generic[OutputT]):
    path: str
    role: str
    name: str
    stop_reason: str
    """`completed`, or the code of what stopped it."""
    message: str
    """The stop in a sentence; empty when it completed."""
    output: OutputT | None
    """What its model wrote as its answer, or as a write-up when it was stopped. None if there is neither."""
    text: str
    """The answer as text. For a stopped agent, its findings without anything that a guard refused."""
    findings: str = field(repr=False)
    """All that a stopped agent had found, raw tool results included. Empty when it completed."""
    share: Decimal | None
    spent: Decimal
    """Its sub-agents included."""
    assumed: Decimal
    """The part of `spent` that was charged at its hold, because the provider gave no usage."""
    steps: int
    adaptations: Sequence[Adaptation]
    messages: Sequence[Message] = field(repr=False)
    error: BaseException | None = field(repr=False)

    @property
    def completed(self) -> bool:
        return self.stop_reason == COMPLETED

    @property
    def report(self) -> str:
        """The text for another model to read, marked if it is not the whole answer."""
        if self.completed:
            return self.text
        return f"[Incomplete: stopped by {self.stop_reason}.]\n{self.text or 'Nothing was found.'}"
