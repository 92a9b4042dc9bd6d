"""The record of one attempt, and the two views of it that applications get."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeAlias

from earmark.agents.messages import Usage
from earmark.guards.call import Kind
from earmark.orchestrator.budget.money import Pico, to_usd

Basis: TypeAlias = Literal["measured", "assumed", "void"]
Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "abandoned", "refused"]


class Identity(NamedTuple):
    """Whose work it is."""

    run_id: str
    tenant: str | None
    feature: str | None
    agent: str


@dataclass(frozen=True, slots=True, kw_only=True)
class CallReservation:
    """A call that has been admitted, and not yet sent."""

    call_id: str
    run_id: str
    tenant: str | None
    feature: str | None
    agent: str
    provider: str
    """`anthropic`, `openai`, `openai-chat`, or `tool` for a priced tool."""
    model: str
    kind: Kind
    attempt: int
    """How many times this call had failed before."""
    input_bound: int
    output_limit: int
    worst_case: Decimal
    declared: bool
    """Whether the worst case is the caller's own ceiling, rather than proven."""
    prices: str
    """Where the rates came from."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSettlement(CallReservation):
    """The same call, once it has ended."""

    charge: Decimal
    basis: Basis
    """`measured` from the provider's usage, `assumed` at the hold, or `void` because nothing was billed."""
    usage: Usage | None
    outcome: Outcome
    error: str | None
    """The reason code, if it did not complete."""

    @property
    def usage_known(self) -> bool:
        return self.usage is not None

    @property
    def breach(self) -> bool:
        return self.charge > self.worst_case


@dataclass(slots=True, eq=False)
class Row:
    call_id: str
    identity: Identity
    provider: str
    model: str
    kind: Kind
    hold: Pico
    attempt: int = 0
    input_bound: int = 0
    output_limit: int = 0
    declared: bool = False
    prices: str = "override"
    charge: Pico = 0
    basis: Basis | None = None
    """None while the hold is open."""
    usage: Usage | None = None
    outcome: Outcome = "completed"
    error: str | None = None

    def reservation(self) -> CallReservation:
        return CallReservation(**self._reserved())

    def settlement(self) -> CallSettlement:
        return CallSettlement(
            **self._reserved(),
            charge=to_usd(self.charge),
            basis=self.basis or "assumed",
            usage=self.usage,
            outcome=self.outcome,
            error=self.error,
        )

    def _reserved(self) -> dict[str, Any]:
        same = ("call_id", "provider", "model", "kind", "attempt", "input_bound", "output_limit", "declared", "prices")
        return (
            {name: getattr(self, name) for name in same} | self.identity._asdict() | {"worst_case": to_usd(self.hold)}
        )
