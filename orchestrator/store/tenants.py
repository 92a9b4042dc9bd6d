"""Tenant budgets, which all the processes on a store share."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal, NamedTuple, TypeAlias, get_args

from earmark.agents.errors import SetupError
from earmark.guards import Refusal
from earmark.guards.amounts import Amount
from earmark.orchestrator.budget.money import Pico, optional_usd, shown, to_pico, to_usd
from earmark.orchestrator.store.calls import DAY_S
from earmark.orchestrator.store.database import Database

Period: TypeAlias = Literal["day", "month", "lifetime"]
PERIODS: tuple[str, ...] = get_args(Period)
SPANS = {"day": "today", "month": "this month", "lifetime": "in all"}
MAX_STORED = to_pico(1_000_000)
"""Amounts are 64-bit numbers of picodollars, which end at about nine million dollars."""

_SPENT_AND_HELD = """
SELECT (SELECT COALESCE(SUM(spent), 0) FROM spend WHERE tenant = ? AND day >= ?),
       (SELECT COALESCE(SUM(cap - spent), 0) FROM runs
        WHERE tenant = ? AND lease IS NOT NULL AND queued IS NULL AND cap > spent)
     + (SELECT COALESCE(SUM(hold), 0) FROM holds WHERE tenant = ? AND claim IS NULL)
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Tenant:
    name: str
    budget: Decimal | None
    period: Period
    """Days and months are UTC. A call counts in the period in which it was held."""
    spent: Decimal
    """In the current period."""
    held: Decimal
    """The unspent part of the envelopes of its open runs, and its gateway calls in flight."""
    remaining: Decimal | None
    run_cap: Decimal | None
    agent_cap: Decimal | None
    call_cap: Decimal | None
    feature_caps: dict[str, Decimal] = field(default_factory=dict)
    """Run caps that replace `run_cap` for some features."""


class TenantState(NamedTuple):
    name: str
    budget: Pico | None = None
    period: Period = "month"
    run_cap: Pico | None = None
    agent_cap: Pico | None = None
    call_cap: Pico | None = None
    is_set_up: bool = False
    spent: Pico = 0
    held: Pico = 0

    def refusal(self, needed: Pico | None, purpose: str) -> Refusal:
        need = f"{purpose} needs {'a cap' if needed is None else f'up to {shown(needed)}'}"
        span = SPANS[self.period]
        held = f" and {shown(self.held)} held by other work" if self.held else ""
        return Refusal(
            "tenant_budget_exceeded",
            f"{need}, and {self.name} has {shown(self.spent)} spent{held}, of {shown(self.budget or 0)} {span}; "
            "raise the tenant's budget or ask for less.",
        )


def stored(amount: Amount, name: str) -> Pico:
    if (value := to_pico(amount, name)) > MAX_STORED:
        raise SetupError(f"A store takes a {name} of up to $1,000,000.")
    return value


def first_day(period: str, now: float) -> int:
    today = int(now // DAY_S)
    return {"day": today, "month": today - datetime.fromtimestamp(now, UTC).day + 1, "lifetime": 0}[period]


def load(db: Database, name: str, now: float, *, figures: bool = False) -> TenantState:
    """Spend and holds are read if the tenant has a budget to compare them with, or if `figures` asks."""
    found = db.one("SELECT name, budget, period, run_cap, agent_cap, call_cap FROM tenants WHERE name = ?", name)
    tenant = TenantState(*found)._replace(is_set_up=True) if found else TenantState(name)
    if tenant.budget is None and not figures:
        return tenant
    spent, held = db.one(_SPENT_AND_HELD, name, first_day(tenant.period, now), name, name)
    return tenant._replace(spent=spent, held=held)


def run_cap(db: Database, tenant: TenantState, feature: str) -> Pico | None:
    found = feature and db.one(
        "SELECT run_cap FROM feature_caps WHERE tenant = ? AND feature = ?", tenant.name, feature
    )
    return found[0] if found else tenant.run_cap


def describe(db: Database, name: str, now: float) -> Tenant:
    tenant = load(db, name, now, figures=True)
    caps = db.run("SELECT feature, run_cap FROM feature_caps WHERE tenant = ? ORDER BY feature", name)
    return Tenant(
        name=name,
        budget=optional_usd(tenant.budget),
        period=tenant.period,
        spent=to_usd(tenant.spent),
        held=to_usd(tenant.held),
        remaining=None if tenant.budget is None else to_usd(max(0, tenant.budget - tenant.spent - tenant.held)),
        run_cap=optional_usd(tenant.run_cap),
        agent_cap=optional_usd(tenant.agent_cap),
        call_cap=optional_usd(tenant.call_cap),
        feature_caps={feature: to_usd(cap) for feature, cap in caps},
    )


def names(db: Database) -> list[str]:
    """Those that were set up, and those that have only spent."""
    return [name for (name,) in db.run("SELECT name FROM tenants UNION SELECT tenant FROM spend ORDER BY 1") if name]


def change(db: Database, name: str, settings: dict[str, Pico | str | None], caps: dict[str, Pico | None]) -> None:
    db.insert("tenants (name, period)", [(name, "month")])
    for column, value in settings.items():
        db.run(f"UPDATE tenants SET {column} = ? WHERE name = ?", value, name)
    for feature, cap in caps.items():
        db.run("DELETE FROM feature_caps WHERE tenant = ? AND feature = ?", name, feature)
        db.insert("feature_caps (tenant, feature, run_cap)", [] if cap is None else [(name, feature, cap)])
