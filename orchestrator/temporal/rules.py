"""What Temporal's activities and handles ask of the store. Each function runs in one transaction."""

from collections.abc import Sequence
from typing import Any

from earmark.agents.approval import Approval
from earmark.agents.text import decode, to_json
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.ledger.rows import ROOT
from earmark.orchestrator.runtime.resume.fingerprint import digest
from earmark.orchestrator.store import journal, leases, runs
from earmark.orchestrator.store.database import Database
from earmark.orchestrator.store.journal import StoredRun
from earmark.orchestrator.store.leases import Lease
from earmark.orchestrator.store.runs import Claim
from earmark.orchestrator.temporal.payloads import GOAL, HOLD_S, NEEDS, Order

_USED = {"used": True}
"""What is left under a format 1 id, so that its call is not listed as waiting again."""


def keep_held(db: Database, now: float, lease: Lease, order: Order) -> bool:
    """Renew the run's hold on its tenant. If Temporal was away so long that it lapsed, hold it again if that can be."""
    claim = order.application.claim
    leases.grant(db, order.holder, now + HOLD_S)
    if runs.is_current(db, claim):
        return True
    lapsed = "SELECT 1 FROM runs WHERE run = ? AND tenant = ? AND status = 'interrupted'"
    if runs.lost_claims(db, {claim.token}, even_if_lapsed=False) or not db.one(lapsed, claim.run, claim.tenant):
        return False
    admission = runs.admit(db, now, lease, order.application, order.holder)
    if admission.waits:
        runs.release(db, now, claim, None)
    return not admission.refusal


def take(db: Database, now: float, lease: Lease, order: Order, claim: Claim, epoch: int) -> StoredRun | None:
    """One branch with its past, unless the run is lost or a later attempt has the branch."""
    if keep_held(db, now, lease, order) and runs.take_branch(db, now, lease, claim, epoch):
        return journal.load(db, claim.run, claim.tenant, claim.branch)
    return None


def others(db: Database, claim: Claim, paths: Sequence[str]) -> StoredRun:
    """The results of other agents, without their steps or their calls."""
    where = "WHERE path IN (*) AND run = ? AND tenant = ?"
    columns = ", ".join(journal.BranchRecord._fields)
    records = db.run_for_keys(f"SELECT {columns} FROM branches {where}", paths, claim.run, claim.tenant)
    ends = [end for path in paths for end in journal.read(db, *claim[:2], "path = ? AND key = ?", path, journal.END)]
    return StoredRun([journal.BranchRecord(*record) for record in records], (), ends)


def recorded(db: Database, run: str, tenant: str, key: str) -> Any:
    found = journal.read(db, run, tenant, "path = ? AND key = ?", ROOT, key)
    return decode(found[0][2]) if found else None


def question(db: Database, claim: Claim) -> Any:
    return recorded(db, claim.run, claim.tenant, GOAL)


def record_decision(db: Database, run: str, tenant: str, approval_id: str, decision: object) -> None:
    entry = journal.Entry(run, tenant, ROOT, _decision_key(approval_id), to_json(decision).encode())
    journal.write_entries(db, [entry])


def decision(db: Database, run: str, tenant: str, approval: Approval) -> Any:
    """What was decided about a call. A decision under a format 1 id moves to the call's own id, and so serves once."""
    if found := recorded(db, run, tenant, _decision_key(approval.id)):
        return found
    call = {"agent": approval.agent, "tool": approval.tool, "arguments": decode(to_json(approval.arguments))}
    for need in _stored_needs(db, run, tenant):
        if "#" in need.get("id", "") and call.items() <= need.items():
            found = recorded(db, run, tenant, _decision_key(need["id"]))
            if found and found != _USED:
                record_decision(db, run, tenant, approval.id, found)
                record_decision(db, run, tenant, need["id"], _USED)
                return found
    return None


def needs(db: Database, run: str, tenant: str) -> dict[str, dict[str, Any]]:
    """What the run's branches are waiting for, less the approvals that have been decided, by their stored ids."""
    waiting = {}
    for number, need in enumerate(_stored_needs(db, run, tenant)):
        if "id" not in need:
            waiting[str(number)] = need
        elif not recorded(db, run, tenant, _decision_key(stored_id := need["id"])):
            # In format 1 an id was only a place in its run, like `worker-1#2.0`, which other runs have too.
            unique_id = f"approval_{digest(tenant, run, stored_id)}" if "#" in stored_id else stored_id
            waiting[stored_id] = need | {"id": unique_id, "tenant": tenant or None}
    return waiting


def _stored_needs(db: Database, run: str, tenant: str) -> list[dict[str, Any]]:
    return [need for _, _, data in sorted(journal.read(db, run, tenant, "key = ?", NEEDS)) for need in decode(data)]


def _decision_key(approval_id: str) -> str:
    return f"decision {approval_id}"


def standing(db: Database, run: str, tenant: str) -> tuple[Claim, Pico | None] | None:
    """The claim under which the run was last admitted, and its cap."""
    sql = "SELECT token, cap FROM claims JOIN runs USING (run, tenant) WHERE run = ? AND tenant = ? AND branch = ?"
    found = db.one(sql, run, tenant, runs.WHOLE_RUN)
    return found and (Claim(run, tenant, found[0]), found[1])
