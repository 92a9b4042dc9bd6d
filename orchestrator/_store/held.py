"""What is held against each tenant, kept as a total so that no admission has to read all the open runs.

Each run records in `runs.held` how much of it the total counts. An index finds the runs for which that is out of date,
so whatever changes a run need not know of the total: a reader adds the difference, and `recount` takes it in.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from earmark.orchestrator._budget.money import Pico
from earmark.orchestrator._store import nesting
from earmark.orchestrator._store.database import Database

_HOLDS = "CASE WHEN lease IS NOT NULL AND queued IS NULL AND cap > spent THEN cap - spent ELSE 0 END"
_OUT_OF_DATE = f"held <> {_HOLDS}"
"""Word for word the condition of an index, which SQLite uses only when a query repeats it."""

OF_TENANT = f"""(
    (SELECT COALESCE(SUM(by_runs + inside), 0) FROM held WHERE tenant = asked.name)
    + (SELECT COALESCE(SUM({_HOLDS} - held), 0) FROM runs WHERE tenant = asked.name AND {_OUT_OF_DATE})
    + (SELECT COALESCE(SUM(hold), 0) FROM holds WHERE tenant = asked.name AND claim IS NULL)
)"""
"""For the tenant `asked.name`: its open runs, its gateway calls in flight, and those of the tenants inside it."""


def recount(db: Database, tenant: str) -> None:
    """A parent sees only the total, so this must follow each change to a run of a tenant that has one."""
    if not tenant:
        return
    where = f"WHERE tenant = ? AND {_OUT_OF_DATE}"
    (change,) = db.one(f"SELECT SUM({_HOLDS} - held) FROM runs {where}", tenant)
    if change is not None:
        db.run(f"UPDATE runs SET held = {_HOLDS} {where}", tenant)
        _add(db, [(tenant, change, 0), *((parent, 0, change) for parent in nesting.parents(db, tenant))])


def add_to_parents(db: Database, changes: Iterable[tuple[str, Pico]]) -> None:
    """For gateway calls, each with its tenant. A hold that is settled is a negative amount."""
    totals: dict[str, Pico] = defaultdict(int)
    for tenant, amount in changes:
        for parent in nesting.parents(db, tenant):
            totals[parent] += amount
    _add(db, [(parent, 0, amount) for parent, amount in totals.items()])


def move(db: Database, tenants: Iterable[str], old_parents: Sequence[str], new_parents: Sequence[str]) -> None:
    """Call it while the tenants are still inside their old parents."""
    amount = 0
    for name in tenants:
        recount(db, name)
        amount += db.one(f"SELECT {OF_TENANT} FROM (SELECT CAST(? AS TEXT) AS name) AS asked", name)[0]
    _add(db, [(parent, 0, -amount) for parent in old_parents])
    _add(db, [(parent, 0, amount) for parent in new_parents])


def _add(db: Database, rows: Sequence[tuple[str, Pico, Pico]]) -> None:
    adding = "by_runs = held.by_runs + excluded.by_runs, inside = held.inside + excluded.inside"
    db.insert("held (tenant, by_runs, inside)", rows, f"(tenant) DO UPDATE SET {adding}")
