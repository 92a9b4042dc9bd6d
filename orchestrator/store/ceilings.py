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
SELECT cap, asked, spent, feature, ran_out, (SELECT COALESCE(SUM(hold), 0) FROM holds WHERE run = ? AND tenant = ?)
FROM runs WHERE run = ? AND tenant = ?
"""
_AGENT = """
SELECT (SELECT COALESCE(SUM(spent), 0) FROM branches WHERE run = ? AND tenant = ? AND path = ?),
       (SELECT COALESCE(SUM(hold), 0) FROM holds WHERE run = ? AND tenant = ? AND agent = ?)
"""


class Ask(NamedTuple):
    row: Row
    key: keys.Key
    run_cap: Pico | None
    """What the client says that its run may spend. It can only lower the cap."""
    least: Pico
    """The hold at the lowest output limit that the call will take."""
    is_rough: bool = False
    """A count would make the hold smaller, so it is placed only if it takes at most half of the room."""
    gives_up: bool = False


class Verdict(NamedTuple):
    """With neither `refusal` nor `shrink_to`, the hold was placed."""

    refusal: Refusal | None = None
    waits: bool = False
    """Only other calls' open holds are in the way."""
    shrink_to: Pico | None = None
    """The room that there is, if the call is to be priced again for it."""
    run_left: Pico | None = None
    tenant_left: Pico | None = None

    @property
    def is_held(self) -> bool:
        return self.refusal is None and self.shrink_to is None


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
        self._asked: dict[tuple[str, str], Pico | None] = {}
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

    def run(self, run: str, tenant: str, feature: str, asked: Pico | None = None, *, create: bool = True) -> Pot:
        """Its cap is the tenant's for the feature of its first call, or the lowest that a client has asked for."""
        db, key = self._db, (run, tenant)
        if key not in self._runs:
            found = db.one(_RUN, *key, *key)
            recorded, lowest, spent, feature, ran_out, held = found or (None, None, 0, feature, "", 0)
            cap = _lowest(lowest, tenants.run_cap(db, self.tenant(tenant)[0], feature))
            if create and not (found and cap == recorded):
                into, row = "runs (run, tenant, feature, cap, started, updated)", (*key, feature, cap, *[self._now] * 2)
                db.insert(into, [row], "(run, tenant) DO UPDATE SET cap = excluded.cap")
            self._runs[key] = Pot("workflow_budget_exceeded", f"the run {run}", cap, spent, held)
            self._asked[key] = lowest
            self._ran_out |= {key} if ran_out else set()
        pot = self._runs[key]
        if (asked := _lowest(asked, self._asked[key])) != self._asked[key]:
            self._asked[key], pot.cap = asked, _lowest(asked, pot.cap)
            db.run("UPDATE runs SET asked = ?, cap = ? WHERE run = ? AND tenant = ?", asked, pot.cap, *key)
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
    admitted = [ask.row for ask, verdict in zip(asks, verdicts, strict=True) if verdict.is_held and not ask.row.basis]
    calls.place(db, [(row, None) for row in admitted], lease.id)
    return verdicts


def _judge(pots: Pots, ask: Ask) -> Verdict:
    (run, _, feature, agent), amount, tenant = ask.row.identity, ask.row.hold, ask.key.tenant
    if not pots.is_active(ask.key.id):
        return Verdict(keys.INVALID)
    standing, of_tenant = pots.tenant(tenant)
    # Code that isn't trusted to name its run must not get a larger cap by naming a feature.
    pinned = standing.run_cap if ask.key.run and feature != ask.key.feature else None
    of_run = pots.run(run, tenant, feature or "", _lowest(ask.run_cap, pinned)) if run else None
    if not standing.is_set_up and not (of_run and of_run.cap is not None):
        return Verdict(
            Refusal("tenant_not_set_up", f"{tenant} has no budget yet; give it one with `earmark tenant set`.")
        )
    limits = [Pot("call_budget_exceeded", "", _lowest(standing.call_cap, tenants.MAX_STORED))]
    if run and agent and standing.agent_cap is not None:
        limits.append(pots.agent(run, tenant, agent, standing.agent_cap))
    limits += [of_run, of_tenant] if of_run else [of_tenant]
    room = min([left for pot in limits if (left := pot.left) is not None])
    refusal, waits, shrink_to = None, False, None
    if amount * (2 if ask.is_rough else 1) <= room:
        for pot in limits:
            pot.held += amount
    elif ask.is_rough or ask.least <= room:
        shrink_to = room
    else:
        short = [pot for pot in limits if pot.left is not None and ask.least > pot.left]
        for_good = [pot for pot in short if pot.spent + ask.least > (pot.cap or 0)]
        blocker, waits = (for_good or short)[0], not (for_good or ask.gives_up)
        refusal = blocker.refusal(ask.least)
        if not waits:
            pots.note_refusal(run, tenant, blocker)
    return Verdict(refusal, waits, shrink_to, of_run.left if of_run else None, of_tenant.left)


def _lowest(one: Pico | None, other: Pico | None) -> Pico | None:
    return other if one is None else one if other is None else min(one, other)
