"""One run: its tree, and every attempt."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial

from earmark.orchestrator.ledger.rows import check_name
from earmark.orchestrator.review import run_list
from earmark.orchestrator.review.attempts import Attempt, attempt
from earmark.orchestrator.review.branches import BranchSummary, tree
from earmark.orchestrator.review.run_list import RunSummary
from earmark.orchestrator.review.selection import NotFound, Selection, Source, check_count, moment, read
from earmark.orchestrator.review.transcripts import RunContent, content
from earmark.orchestrator.store import calls, corrections

_NAMED = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class RunDetail:
    run: RunSummary
    as_of: datetime
    branches: list[BranchSummary]
    """Depth first. The first is the run itself."""
    attempts: list[Attempt]
    """In the order that they were held, those in flight included."""
    omitted: int
    """How many earlier attempts `limit` left out."""
    pruned: bool
    """Whether `earmark prune` has dropped its transcripts."""
    content: RunContent | None
    """Only with `prompts=True`."""


async def show(
    store: Source, run_id: str, *, tenant: str | None = None, prompts: bool = False, limit: int | None = None
) -> RunDetail:
    """A run, by its id or the start of it. Ids are unique only within a tenant; `tenant=""` is a run without one.

    With `limit`, only that many of the latest settled attempts are read.
    """
    check_name(run_id, "A run's id")
    check_count(limit or 0, "limit")
    return await read(store, partial(_detail, run_id=run_id, prompts=prompts, limit=limit), tenant=tenant)


def _detail(selection: Selection, run_id: str, prompts: bool, limit: int | None) -> RunDetail:
    db, run = selection.db, _find(selection, run_id)
    where, key = "WHERE run = ? AND tenant = ?", (run.run_id, run.tenant or "")
    latest = "" if limit is None else f"LIMIT {limit}"
    settled = db.run(f"SELECT {calls.SETTLED} FROM calls {where} ORDER BY at DESC {latest}", *key)
    in_flight = db.run(f"SELECT {calls.HELD}, {selection.orphaned} FROM holds {where}", *key)
    holds = {calls.held_row(found): bool(found[-1]) for found in in_flight}
    rows = [*map(calls.settled_row, settled), *holds]
    rows.sort(key=lambda row: (row.at, len(row.call_id), row.call_id))
    branches, corrected = tree(selection, run, list(holds)), corrections.of_run(db, *key)
    return RunDetail(
        run=run,
        as_of=moment(selection.now),
        branches=branches,
        attempts=[
            attempt(row, is_stale=holds.get(row, False), corrected_by=corrected.get(row.call_id, 0)) for row in rows
        ],
        omitted=run.calls - len(settled),
        pruned=bool(db.one(f"SELECT pruned FROM runs {where}", *key)[0]),
        content=content(selection, *key, [branch.path for branch in branches]) if prompts else None,
    )


def _find(selection: Selection, name: str) -> RunSummary:
    def matching(among: Selection, test: str) -> list[RunSummary]:
        where, values = among.where(None, test)
        sql = f"{run_list.select(among)} {where} ORDER BY run, tenant LIMIT {_NAMED + 1}"
        return [run_list.summary(each) for each in among.db.run(sql, name, *values)]

    found = matching(selection, "run = ?") or matching(selection, f"substr(run, 1, {len(name)}) = ?")
    if len(found) == 1:
        return found[0]
    if len(ids := list(dict.fromkeys(run.run_id for run in found))) > 1:
        raise NotFound(f"Several runs start with {name!r}: {_some(ids)}; give more of the id.")
    if found := found or matching(selection._replace(tenant=None), "run = ?"):
        owners = _some([run.tenant or "'' (no tenant)" for run in found])
        raise NotFound(f"The id {found[0].run_id!r} belongs to {owners}; name the tenant whose run you mean.")
    raise NotFound(f"There is no run {name!r} in this store; `earmark runs` lists those that are.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + " and more" * (len(names) > _NAMED)
