"""Spend by day, model, run, branch and parent, kept as calls settle so that no question has to read every call."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from earmark.orchestrator.ledger import Row
from earmark.orchestrator.store import credits, held, nesting
from earmark.orchestrator.store.database import Database
from earmark.orchestrator.store.periods import DAY_S

_TOTALS = ("spent", "assumed", "calls", "breaches")


def add(db: Database, changes: Sequence[tuple[Row, int]]) -> None:
    """Each settled row comes with 1 to add it, or -1 to take it out."""
    days, models, runs, branches = (defaultdict[tuple[Any, ...], list[int]](lambda: [0] * 4) for _ in range(4))
    inside, cache_saved = Counter[tuple[str, int]](), Counter[tuple[Any, ...]]()
    held_at: dict[tuple[str, int], float] = {}
    for row, sign in changes:
        run, tenant, feature, agent = row.identity
        day, charge = int(row.at // DAY_S), sign * row.charge
        line = (tenant or "", day, feature or "")
        totals = [days[line], models[model := (*line, row.provider, row.model)]]
        cache_saved[model] += sign * row.cache_saved
        if run:
            totals += runs[run, tenant or ""], branches[run, tenant or "", agent]
        for total in totals:
            total[0] += charge
            total[1] += charge if row.basis == "assumed" else 0
            total[2] += sign
            total[3] += sign if row.charge > row.hold else 0
        for parent in row.parents:
            inside[parent, day] += charge
        for name in (tenant, *row.parents) if tenant else ():
            held_at[name, day] = min(row.at, held_at.get((name, day), row.at))
    for table, key, sums in (
        ("spend", "tenant, day, feature", days),
        ("runs", "run, tenant", runs),
        ("branches", "run, tenant, path", branches),
    ):
        _add(db, table, key, _TOTALS, [(*names, *total) for names, total in sums.items()])
    by_model = [(*names, *total, cache_saved[names]) for names, total in models.items()]
    _add(db, "model_spend", "tenant, day, feature, provider, model", [*_TOTALS, "cache_saved"], by_model)
    _add(db, "spend_inside", "tenant, day", ["spent"], [(*names, spent) for names, spent in inside.items()])
    for tenant in {tenant for _, tenant in runs if nesting.parents(db, tenant)}:
        held.recount(db, tenant)
    for (name, _), at in sorted(held_at.items()):
        if nesting.has_credits(db, name):
            credits.draw(db, name, at)


def _add(db: Database, table: str, key: str, columns: Sequence[str], rows: list[tuple[Any, ...]]) -> None:
    adding = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in columns)
    db.insert(f"{table} ({key}, {', '.join(columns)})", sorted(rows), f"({key}) DO UPDATE SET {adding}")
