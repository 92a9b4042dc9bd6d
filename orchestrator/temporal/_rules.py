"""What Temporal's activities and handles ask of the store. Each function runs in one transaction."""

from collections.abc import Sequence

from earmark.orchestrator._ledger.rows import ROOT
from earmark.orchestrator._runtime.resume import tool_state
from earmark.orchestrator._store import journal, leases, runs
from earmark.orchestrator._store.database import Database
from earmark.orchestrator._store.journal import StoredRun
from earmark.orchestrator._store.leases import Lease
from earmark.orchestrator._store.runs import Claim
from earmark.orchestrator.temporal._payloads import HOLD_S, SubmittedRun


def keep_held(db: Database, now: float, lease: Lease, submitted: SubmittedRun) -> bool:
    """Renew the run's hold on its tenant. If Temporal was away so long that it lapsed, hold it again if that can be."""
    claim = submitted.request.claim
    leases.grant(db, submitted.holder, now + HOLD_S)
    if runs.is_current(db, claim):
        return True
    lapsed = "SELECT 1 FROM runs WHERE run = ? AND tenant = ? AND status = 'interrupted'"
    if runs.lost_claims(db, {claim.token}, even_if_lapsed=False) or not db.one(lapsed, claim.run, claim.tenant):
        return False
    admission = runs.admit(db, now, lease, submitted.request, submitted.holder)
    if admission.waits:
        runs.release(db, now, claim, None)
    return not admission.refusal


def take(db: Database, now: float, lease: Lease, submitted: SubmittedRun, claim: Claim, epoch: int) -> StoredRun | None:
    """One branch with its past, unless the run is lost or a later attempt has the branch."""
    if keep_held(db, now, lease, submitted) and runs.take_branch(db, now, lease, claim, epoch):
        past = journal.load(db, claim.run, claim.tenant, claim.branch)
        shared = journal.read(db, claim.run, claim.tenant, "path = ? AND key LIKE ?", ROOT, f"{tool_state.KEY}%")
        return past._replace(entries=[*past.entries, *shared])
    return None


def others(db: Database, claim: Claim, paths: Sequence[str]) -> StoredRun:
    """The results of other agents, without their steps or their calls."""
    where = "WHERE path IN (*) AND run = ? AND tenant = ?"
    columns = ", ".join(journal.BranchRecord._fields)
    records = db.run_for_keys(f"SELECT {columns} FROM branches {where}", paths, claim.run, claim.tenant)
    ends = [end for path in paths for end in journal.read(db, *claim[:2], "path = ? AND key = ?", path, journal.END)]
    return StoredRun([journal.BranchRecord(*record) for record in records], (), ends)
