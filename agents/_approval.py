"""Asking a person before a tool runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits for a decision."""

    id: str
    """Names this call of this run, with these arguments, and no other. It is the same when the run is resumed."""
    run_id: str
    agent: str
    tool: str
    arguments: Mapping[str, Any]
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class Approve:
    """Run the tool. `arguments` replaces the ones that it names, and is validated like the model's own."""

    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Deny:
    """Don't run the tool. The model is told the reason."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Wait:
    """Decide later. The run ends as `waiting`, and the question is asked again when it is resumed from its store."""


NOBODY_THERE = Deny("Nobody is there to approve it.")

Approver: TypeAlias = Callable[[Approval], Approve | Deny | Wait | Awaitable[Approve | Deny | Wait]]
