"""What is asked of a run from outside. Whoever works on the run, now or later, finds it here."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from earmark.orchestrator._budget.money import Pico
from earmark.orchestrator._store.database import Database


class ControlRequest(NamedTuple):
    run: str
    tenant: str
    id: str
    kind: Literal["cancel", "stop", "top_up", "decided"]
    amount: Pico = 0
    """Of a top-up, by which the run's stored cap has already been raised."""
    agent: str = ""
    """The one whose approval was decided."""


_COLUMNS = ", ".join(ControlRequest._fields)


def add(db: Database, request: ControlRequest) -> None:
    db.insert(f"requests ({_COLUMNS})", [request], "(run, tenant, id) DO NOTHING")


def of_run(db: Database, run: str, tenant: str) -> list[ControlRequest]:
    return [
        ControlRequest(*row)
        for row in db.run(f"SELECT {_COLUMNS} FROM requests WHERE run = ? AND tenant = ?", run, tenant)
    ]


def is_cancelled(db: Database, run: str, tenant: str) -> bool:
    return any(request.kind == "cancel" for request in of_run(db, run, tenant))


def for_process(db: Database, lease: str, runners: Collection[str]) -> list[tuple[str | None, ControlRequest]]:
    """For the runs under a lease, and for those of some runners, each with its run's runner."""
    sql = f"SELECT runner, {_COLUMNS} FROM requests JOIN runs USING (run, tenant) WHERE"
    found = {
        *db.run(f"{sql} lease = ?", lease),
        *(db.run_for_keys(f"{sql} runner IN (*)", [*runners]) if runners else ()),
    }
    return [(runner, ControlRequest(*row)) for runner, *row in sorted(found, key=lambda row: row[1:])]


def take_up(db: Database, run: str, tenant: str) -> Pico:
    """As a run is admitted: drop what only asked it to go on, and say how much it was topped up by."""
    sql = "DELETE FROM requests WHERE run = ? AND tenant = ? AND kind IN ('top_up', 'decided') RETURNING amount"
    return sum(amount for (amount,) in db.run(sql, run, tenant))


def drop(db: Database, run: str, tenant: str) -> None:
    db.run("DELETE FROM requests WHERE run = ? AND tenant = ?", run, tenant)
