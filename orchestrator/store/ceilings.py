"""A gateway's holds. Its runs have no end, so each call is held against its agent, run and tenant at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico, shown
from earmark.orchestrator.ledger import Row
from earmark.orchestrator.store import calls, keys, tenants
from earmark.orchestrator.store.database import Database
from earmark.orchestrator.store.leases import Lease

_RUN = """
SELECT cap, spent, feature, ran_out, (SELECT COALESCE(SUM(hold), 0) FROM holds WHERE run = ? AND tenant = ?)
FROM runs WHERE run = ? AND tenant = ?
"""
_AGENT = """
SELECT (SELECT COALESCE(SUM(spent), 0) FROM branches WHERE run = ? AND tenant = ? AND path = ?),
       (SELECT COALESCE(SUM(hold), 0) FROM holds WHERE run = ? AND tenant = ? AND agent = ?)
"""


SHRINK = Refusal("hold_can_shrink")
"""Not a refusal that a client sees: the gateway asks again with a tighter hold."""


class Ask(NamedTuple):
    row: Row
    key: str
    run_cap: Pico | None = None
    """What the client says that its run may spend. It can only lower the cap."""
    can_shrink: bool = False
    """The hold could be made smaller, so it is placed only if it takes at most half of the room."""
    looks_only: bool = False
    gives_up: bool = False


class Verdict(NamedTuple):
    refusal: Refusal | None
    waits: bool = False
    """Only other calls' open holds are in the way."""
    room: Pico | None = None
    """The largest hold that would have fitted now."""
    room_later: Pico | None = None
    """The same, if all the open holds came to nothing."""
    run_left: Pico | None = None
    tenant_left: Pico | None = None


@dataclass(slots=True)
class Pot:
    code: str
    name: str
    cap: Pico | None
    spent: Pico = 0
    held: Pico = 0

    @property
    def left(self) -> Pico | None:
        return None if self.cap is None else max(0, self.cap - self.spent - self.held)

    def refusal(self, needed: Pico) -> Refusal:
        held = f" and {shown(self.held)} held" if self.held else ""
        has = f"{self.name} has {shown(self.spent)} spent{held}, of {shown(self.cap or 0)}"
        if self.code == "call_budget_exceeded":
            has = f"one call may cost {shown(self.cap or 0)}"
        return Refusal(self.code, f"The call needs up to {shown(needed)}, and {has}; ask for less, or raise that cap.")


class Pots:
    """The ceilings as they stand, each read once in a transaction."""

    def __init__(self, db: Database, now: float) -> None:
        self._db, self._now = db, now
        self._tenants: dict[str, tuple[tenants.Standing, Pot]] = {}
        self._runs: dict[tuple[str, str], Pot] = {}
        self._agents: dict[tuple[str, str, str], Pot] = {}
        self._keys: dict[str, bool] = {}
        self._ran_out: set[tuple[str, str]] = set()

    def is_active(self, key: str) -> bool:
        if key not in self._keys:
            self._keys[key] = keys.is_active(self._db, key)
        return self._keys[key]

    def tenant(self, name: str) -> tuple[tenants.Standing, Pot]:
        if name not in self._tenants:
            standing = tenants.standing(self._db, name, self._now)
            pot = Pot("tenant_budget_exceeded", f"the tenant {name}", standing.budget, standing.spent, standing.held)
            self._tenants[name] = standing, pot
        return self._tenants[name]

    def run(self, run: str, tenant: str, feature: str, lower: Pico | None = None, *, create: bool = True) -> Pot:
        """A run's cap is set by the feature of its first call, and after that can only fall."""
        db, key = self._db, (run, tenant)
        if key not in self._runs:
            if not (found := db.one(_RUN, *key, *key)):
                found = (tenants.run_cap(db, self.tenant(tenant)[0], feature), 0, feature, "", 0)
                first = [(*key, feature, found[0], self._now, self._now)] if create else []
                db.insert("runs (run, tenant, feature, cap, started, updated)", first)
            self._runs[key] = Pot("workflow_budget_exceeded", f"the run {run}", found[0], found[1], found[4])
            self._ran_out |= {key} if found[3] else set()
        pot = self._runs[key]
        if lower is not None and (pot.cap is None or lower < pot.cap):
            pot.cap = lower
            db.run("UPDATE runs SET cap = ? WHERE run = ? AND tenant = ?", lower, *key)
        return pot

    def agent(self, run: str, tenant: str, agent: str, cap: Pico) -> Pot:
        if (key := (run, tenant, agent)) not in self._agents:
            self._agents[key] = Pot(
                "agent_budget_exceeded", f"the agent {agent}", cap, *self._db.one(_AGENT, *key, *key)
            )
        return self._agents[key]

    def note_refusal(self, run: str, tenant: str, pot: Pot) -> None:
        if (run, tenant) not in self._ran_out and pot.code in ("workflow_budget_exceeded", "agent_budget_exceeded"):
            self._ran_out.add((run, tenant))
            what = "run" if pot.code == "workflow_budget_exceeded" else "agent"
            self._db.run("UPDATE runs SET ran_out = ? WHERE run = ? AND tenant = ?", what, run, tenant)


def hold(db: Database, now: float, lease: Lease, asks: Sequence[Ask], *, again: bool) -> list[Verdict]:
    if again:
        db.among("DELETE FROM holds WHERE id IN (*)", [ask.row.call_id for ask in asks])
    pots = Pots(db, now)
    verdicts = [_judge(pots, ask) for ask in asks]
    # A call that was given up on while it queued has its settlement on the way, and must not be held after it.
    admitted = [ask.row for ask, verdict in zip(asks, verdicts, strict=True) if not (verdict.refusal or ask.row.basis)]
    calls.place(db, [(row, None) for row in admitted], lease.id)
    return verdicts


def _judge(pots: Pots, ask: Ask) -> Verdict:
    (run, tenant, feature, agent), amount = ask.row.identity, ask.row.hold
    if not pots.is_active(ask.key):
        return Verdict(keys.INVALID)
    standing, of_tenant = pots.tenant(tenant := tenant or "")
    of_run = pots.run(run, tenant, feature or "", ask.run_cap) if run else None
    if not standing.is_set_up and not (of_run and of_run.cap is not None):
        return Verdict(
            Refusal("tenant_not_set_up", f"{tenant} has no budget yet; give it one with `earmark tenant set`.")
        )
    limits = [Pot("call_budget_exceeded", "", standing.call_cap)]
    if run and agent and standing.agent_cap is not None:
        limits.append(pots.agent(run, tenant, agent, standing.agent_cap))
    limits += [of_run, of_tenant] if of_run else [of_tenant]
    capped = [(pot, max(0, pot.cap - pot.spent)) for pot in limits if pot.cap is not None]
    room = min((pot.left or 0 for pot, _ in capped), default=None)
    room_later = min((unspent for _, unspent in capped), default=None)
    for_good = next((pot for pot, unspent in capped if amount > unspent), None)
    blocker = for_good or next((pot for pot, _ in capped if amount > (pot.left or 0)), None)
    refusal = blocker.refusal(amount) if blocker else None
    if ask.can_shrink and room is not None and (ask.looks_only or 2 * amount > room):
        refusal = SHRINK
    elif not blocker:
        for pot in limits:
            pot.held += amount
    elif for_good or ask.gives_up:
        pots.note_refusal(run, tenant, blocker)
    return Verdict(
        refusal, bool(blocker and not for_good), room, room_later, of_run.left if of_run else None, of_tenant.left
    )
