"""What an alert says."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from earmark.guards._amounts import dollars
from earmark.orchestrator._budget.figures import percentage
from earmark.orchestrator._store.periods import SPANS


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    """News of a budget that is filling, a refusal or a breach."""

    kind: Literal["budget", "refusal", "breach"]
    tenant: str | None
    at: float

    fraction: Decimal | None = None
    """The part of the budget that was reached."""
    budget_of: str | None = None
    """Whose budget it is. For a refusal that may be a parent of `tenant`."""
    spent: Decimal | None = None
    budget: Decimal | None = None
    """With the credit of this period."""
    period: str | None = None
    """These four are set when the alert is about a tenant's budget, as a refusal may be too."""

    run_id: str | None = None
    agent: str | None = None
    feature: str | None = None
    reason: str | None = None
    """A refusal's code."""
    message: str | None = field(default=None, repr=False)
    """A refusal's sentence. A guard may quote the prompt in it, so it is not part of `text`."""

    model: str | None = None
    hold: Decimal | None = None
    charge: Decimal | None = None

    @property
    def text(self) -> str:
        """Names, codes and figures, and nothing that a user or a model wrote."""
        if self.kind == "budget":
            return f"{self.tenant} has reached {percentage(self.fraction or Decimal(0))} of its budget: {self._spend}."
        names = {"tenant": self.tenant, "feature": self.feature, "run": self.run_id, "agent": self.agent}
        where = ", ".join(f"{what} {name}" for what, name in names.items() if name)
        if self.kind == "refusal":
            whose = "The tenant" if self.budget_of in (None, self.tenant) else f"It is inside {self.budget_of}, which"
            standing = "" if self.budget is None else f" {whose} has {self._spend}."
            return f"Work was refused as {self.reason} ({where}).{standing}"
        return (
            f"A call to {self.model} cost {_usd(self.charge)}, above its hold of {_usd(self.hold)} ({where}). "
            "Check the model's price, and that its server honours output limits."
        )

    @property
    def _spend(self) -> str:
        return f"{_usd(self.spent)} spent of {_usd(self.budget)} {SPANS[self.period or 'lifetime']}"


def _usd(amount: Decimal | None) -> str:
    return dollars(amount or Decimal(0))
