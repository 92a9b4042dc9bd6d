"""The tenants that are nearest to their budgets."""

from earmark.orchestrator.review.selection import Selection
from earmark.orchestrator.store import nesting, tenants
from earmark.orchestrator.store.periods import PERIODS, first_day
from earmark.orchestrator.store.tenants import Tenant

_BUDGETS = """
SELECT name, budget, period FROM tenants WHERE name <> '' AND budget IS NOT NULL
UNION ALL SELECT never_set.tenant, budget, period
FROM tenants, (SELECT tenant FROM spend EXCEPT SELECT name FROM tenants) AS never_set
WHERE name = '' AND budget IS NOT NULL
"""


def fullest(selection: Selection, limit: int) -> list[Tenant]:
    """Each in its own current period, whatever the period of the report. For one tenant, it and its parents."""
    db, now, name = selection.db, selection.now, selection.tenant
    names = _ranked(selection, limit) if name is None else [name, *nesting.parents(db, name)] if name else []
    found = [tenants.describe(db, each, now) for each in names]
    found = [each for each in found if each.budget is not None]
    return sorted(found, key=lambda each: (-float(each.spent) / (float(each.limit or 0) + 1e-12), each.name))[:limit]


def _ranked(selection: Selection, limit: int) -> list[str]:
    """One query ranks them all. It leaves out credit, so the few that have any are all looked at."""
    first = " ".join(f"WHEN '{period}' THEN {first_day(period, selection.now)}" for period in PERIODS)
    in_period = f"tenant = name AND day >= CASE period {first} END"
    spent = " + ".join(
        f"(SELECT COALESCE(SUM(CAST(spent AS DOUBLE PRECISION)), 0) FROM {table} WHERE {in_period})"
        for table in ("spend", "spend_inside")
    )
    credited = "SELECT DISTINCT tenant FROM credits"
    ranked = f"WHERE name NOT IN ({credited}) ORDER BY ({spent}) / (budget + 1) DESC, name LIMIT {limit}"
    found = selection.db.run(f"SELECT name FROM ({_BUDGETS}) AS budgets {ranked}") + selection.db.run(credited)
    return [name for (name,) in found]
