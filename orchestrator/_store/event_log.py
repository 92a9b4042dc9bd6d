"""A job's events, numbered from 1 in the order in which they landed."""

from collections.abc import Sequence

from earmark.orchestrator._store.database import Database

PAGE = 500
_WHERE = "WHERE run = ? AND tenant = ?"


def append(db: Database, run: str, tenant: str, events: Sequence[bytes], *, again: bool = False) -> None:
    """Under the run's lock. If they may have landed `again`, each is known by its text, which has its time in it."""
    last = db.one(f"SELECT COALESCE(MAX(id), 0) FROM events {_WHERE}", run, tenant)[0]
    if again:
        landed = {bytes(data) for (data,) in db.run(f"SELECT data FROM events {_WHERE}", run, tenant)}
        events = [data for data in events if data not in landed]
    rows = [(run, tenant, number, data) for number, data in enumerate(events, last + 1)]
    db.insert("events (run, tenant, id, data)", rows)


def read(db: Database, run: str, tenant: str, after: int) -> list[tuple[int, bytes]]:
    return db.run(f"SELECT id, data FROM events {_WHERE} AND id > ? ORDER BY id LIMIT {PAGE}", run, tenant, after)
