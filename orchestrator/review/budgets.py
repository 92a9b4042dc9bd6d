"""The tenants that are nearest to their budgets."""

from earmark.orchestrator.review.selection import Selection
from earmark.orchestrator.store import tenants
from earmark.orchestrator.store.tenants import PERIODS, Tenant


def fullest(selection: Selection, limit: int) -> list[Tenant]:
    """Each in its own current period, whatever the period of the report. One query ranks them all."""
    db, now, name = selection.db, selection.now, selection.tenant
    first_day = " ".join(f"WHEN '{period}' THEN {tenants.first_day(period, now)}" for period in PERIODS)
    in_period = f"tenant = name AND day >= CASE period {first_day} END"
    spent = f"(SELECT COALESCE(SUM(CAST(spent AS DOUBLE PRECISION)), 0) FROM spend WHERE {in_period})"
    only, values = ("", []) if name is None else ("AND name = ?", [name])
    ranked = f"ORDER BY {spent} / (budget + 1) DESC, name LIMIT {limit}"
    found = db.run(f"SELECT name FROM tenants WHERE name <> '' AND budget IS NOT NULL {only} {ranked}", *values)
    return [tenants.describe(db, each, now) for (each,) in found]
