"""Guards for what a model does: a tool call before it runs, and a reply before it is used."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from earmark.guards._call import Refusal

Verdict: TypeAlias = Refusal | Awaitable[Refusal | None] | None


class ToolUse(NamedTuple):
    """A tool call that is about to run. Every field has a default, so a test names only those that matter."""

    tool: str = ""
    arguments: Mapping[str, Any] = MappingProxyType({})
    """Validated, as the tool would get them."""
    agent: str = "run"
    role: str = ""
    run_id: str = ""
    tenant: str | None = None
    feature: str | None = None


class ModelReply(NamedTuple):
    """A reply that has been paid for, and that nothing has read yet."""

    text: str = ""
    """With the cut-off replies that it continues."""
    tool_calls: Sequence[tuple[str, str]] = ()
    """Each tool's name, and its arguments as the model wrote them."""
    model: str = ""
    agent: str = "run"
    role: str = ""
    run_id: str = ""
    tenant: str | None = None
    feature: str | None = None


@dataclass(frozen=True, slots=True)
class ToolGuard:
    """Makes a function a guard of tool calls. A refused call is not run, and the model is told why."""

    rule: Callable[[ToolUse], Verdict]

    def __call__(self, use: ToolUse) -> Verdict:
        return self.rule(use)


@dataclass(frozen=True, slots=True)
class ReplyGuard:
    """Makes a function a guard of replies. A refused reply is dropped, and its agent stops."""

    rule: Callable[[ModelReply], Verdict]

    def __call__(self, reply: ModelReply) -> Verdict:
        return self.rule(reply)
