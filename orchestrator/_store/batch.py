"""Everything that was asked for while the last commit was on its way, done in one transaction."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from earmark.orchestrator._ledger import Row
from earmark.orchestrator._store import calls, ceilings, event_log, journal, nesting, runs
from earmark.orchestrator._store.database import Database, lock_key
from earmark.orchestrator._store.journal import BranchRecord, Entry
from earmark.orchestrator._store.leases import Lease

Rule: TypeAlias = Callable[[Database, float], Any]


@dataclass(slots=True, eq=False)
class Write:
    """One request to the store. Its parts land together or not at all."""

    tenant: str
    run: str
    token: str | None = None
    """The claim that its hold, branch and entries depend on. A settlement depends on none."""
    hold: Row | None = None
    gateway_hold: ceilings.HoldRequest | None = None
    settlement: Row | None = None
    branch: BranchRecord | None = None
    entries: Sequence[Entry] = ()
    event: bytes | None = None
    rule: Rule | None = None
    other_tenant: str = ""
    """One more whose lock its rule needs."""
    ends_run: bool = False
    """Its rule releases a run, which would otherwise stay held for as long as this process lives."""
    on_rejected: Callable[[Exception], object] | None = None
    """Called on the writer's thread if the write is dropped, before any later write is made."""
    answer: "asyncio.Future[Any] | None" = None
    result: Any = None

    @property
    def must_land(self) -> bool:
        """Whether to keep it while the store forbids it. Any other rule fails, and holds nothing up."""
        return self.rule is None or self.ends_run


def apply(db: Database, now: float, lease: Lease, writes: Sequence[Write], *, again: bool) -> None:
    """`again` says that an earlier try may have been committed without our hearing of it."""
    tenants = {name for write in writes for name in (write.tenant, write.other_tenant) if name}
    nesting.lock(db, tenants, {lock_key("", write.run) for write in writes if write.run and not write.tenant})
    if claimed := [write for write in writes if write.hold or write.branch or write.entries]:
        lapsed = runs.lost_claims(db, {write.token for write in claimed if write.token}, even_if_lapsed=True)
        _hold(db, lease, [write for write in claimed if write.hold], lapsed)
        _record(db, [write for write in claimed if write.branch or write.entries], lapsed)
    _log(db, [write for write in writes if write.event], again=again)
    if settlements := [write.settlement for write in writes if write.settlement]:
        calls.settle(db, settlements)
    if asking := [write for write in writes if write.gateway_hold]:
        decisions = ceilings.hold(
            db, now, lease, [write.gateway_hold for write in asking if write.gateway_hold], again=again
        )
        for write, decision in zip(asking, decisions, strict=True):
            write.result = decision
    for write in writes:
        if write.rule:
            write.result = write.rule(db, now)


def _hold(db: Database, lease: Lease, writes: list[Write], lapsed: set[str]) -> None:
    if writes:
        for write in writes:
            write.result = runs.LOST if write.token in lapsed else None
        calls.place(db, [(write.hold, write.token) for write in writes if write.hold and not write.result], lease.id)


def _record(db: Database, writes: list[Write], lapsed: set[str]) -> None:
    """A reply that comes after its lease is kept, unless a new owner has begun a history of its own."""
    taken_over = runs.lost_claims(db, lapsed, even_if_lapsed=False) if lapsed else ()
    kept = [write for write in writes if write.token not in taken_over]
    if branches := [write.branch for write in kept if write.branch]:
        journal.write_branches(db, branches)
    if entries := [entry for write in kept for entry in write.entries]:
        journal.write_entries(db, entries)


def _log(db: Database, writes: list[Write], *, again: bool) -> None:
    by_run = defaultdict(list)
    for write in writes:
        by_run[write.run, write.tenant].append(write.event or b"")
    for (run, tenant), events in by_run.items():
        event_log.append(db, run, tenant, events, again=again)
