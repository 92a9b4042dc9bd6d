"""A branch's place in the tree: its money, its limits and its lifetime."""

import asyncio
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Protocol, Self

from earmark.agents.approval import Approval, Approver
from earmark.agents.errors import RunNotPermitted, SetupError, Stopped
from earmark.agents.events import Event
from earmark.agents.result import Adaptation
from earmark.agents.shield import to_completion
from earmark.agents.text import encode
from earmark.agents.timeouts import Timeout
from earmark.guards import Chain, History, Limits, Refusal
from earmark.guards.limits import ceilings_of, narrow
from earmark.guards.spending import out_of_money
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import Pico, optional_usd, shown, to_usd
from earmark.orchestrator.ledger import Account
from earmark.orchestrator.ledger.rows import ROOT, Identity, check_name
from earmark.orchestrator.policy import Shortfall
from earmark.orchestrator.runtime.resume.fingerprint import digest
from earmark.orchestrator.runtime.resume.recovery import WAITING, EarlierBranch
from earmark.orchestrator.runtime.state.call_lock import CallLock
from earmark.orchestrator.runtime.state.run import RunState
from earmark.orchestrator.store.journal import BranchRecord, Entry

CANCELLED = Refusal("cancelled", "The run was cancelled.")
_OUT_OF_MONEY = ("agent_budget_exceeded", "workflow_budget_exceeded")


class TopUpSource(Protocol):
    """Whoever funded a worker, and may find it more."""

    rebalances: bool

    async def rebalance(self, worker: "BranchState", amount: Pico) -> bool: ...

    async def skip_optional(self, worker: "BranchState", amount: Pico) -> bool: ...


def has_passed(deadline: float | None) -> bool:
    """A timer may fire a clock tick early."""
    return deadline is not None and asyncio.get_running_loop().time() + 0.001 >= deadline


class BranchState:
    def __init__(
        self,
        run: RunState,
        account: Account,
        chain: Chain,
        parent: Self | None = None,
        path: str = ROOT,
        role: str = "",
    ) -> None:
        self.run_state, self.account, self.parent, self.path, self.role = run, account, parent, path, role
        self.identity = Identity(run.id, run.tenant, run.feature, path)
        self.inherited, self.chain = chain, chain if role else chain.without_default_steps
        """`chain` also has the limits of the agent at work here, which its helpers don't inherit."""
        self.depth: int = parent.depth + 1 if parent else 0
        self.deadline: float | None = parent.deadline if parent else None
        self.call_lock: CallLock | None = (
            CallLock() if account.cap is not None else parent.call_lock if parent else None
        )
        self.watched = run.watched
        self.history = History()
        self.steps = self.retries = 0
        self.adaptations: list[Adaptation] = []
        self.top_up_source: TopUpSource | None = None
        self.needs_two_attempts = False
        self.stop_reason: Refusal | None = None
        """Why it takes no more calls."""
        self.timers: list[Timeout] = []
        """One for each piece of work under way here, through which it can be ended."""
        self._children: dict[BranchState, None] = {}
        self._quiet: asyncio.Event | None = None
        self._busy = 0
        self.earlier: EarlierBranch | None = None
        self.key, self._opened = "", 0.0

    @property
    def run_id(self) -> str:
        return self.run_state.id

    @property
    def tenant(self) -> str | None:
        return self.run_state.tenant

    @property
    def feature(self) -> str | None:
        return self.run_state.feature

    @property
    def deps(self) -> Any:
        return self.run_state.deps

    @property
    def approver(self) -> Approver | None:
        return self.run_state.approver

    @property
    def share(self) -> Decimal | None:
        """Its cap; None if it spends from an ancestor's."""
        return optional_usd(self.account.cap)

    @property
    def spent(self) -> Decimal:
        """All charges, here and below."""
        return to_usd(self.account.spent)

    @property
    def assumed(self) -> Decimal:
        """The part of `spent` that was charged at its hold, because the provider gave no usage."""
        return to_usd(self.account.assumed)

    @property
    def held(self) -> Decimal:
        """The worst cases of the calls in flight."""
        return to_usd(self.account.held)

    @property
    def remaining(self) -> Decimal | None:
        """The cap, less all spend and open call holds."""
        return optional_usd(self.account.remaining)

    @property
    def available(self) -> Decimal | None:
        """What a call or a new share could take: `remaining`, less what open children were given."""
        return optional_usd(self.account.available)

    @property
    def has_own_share(self) -> bool:
        return self.account.purse is not self.run_state.account and self.account.purse is not None

    def emit(self, event: type[Event], **fields: Any) -> None:
        if self.run_state.listeners:
            self.run_state.tell(
                event(run_id=self.run_state.id, tenant=self.run_state.tenant, agent=self.path, **fields)
            )

    def unique_key(self, *parts: object) -> str:
        run = self.run_state
        # Without a store nothing is resumed, so a second run under the same id is another run.
        return digest(run.tenant, run.id, None if run.journal else run.call_prefix, self.path, *parts)

    def adapted(self, kind: str, detail: str) -> None:
        self.adaptations.append(Adaptation(self.path, kind, detail))
        self.emit(events.Adapted, kind=kind, detail=detail)
        self.save()

    def count_retries(self, change: int) -> None:
        """Each retry adds one to the pile, here and across the run, and each success takes one off."""
        self.retries, self.run_state.retries = max(0, self.retries + change), max(0, self.run_state.retries + change)

    def refuse(self, refusal: Refusal, kind: type[RunNotPermitted] = RunNotPermitted) -> RunNotPermitted:
        if refusal.code in _OUT_OF_MONEY:
            self.run_state.ran_out.add(self.role or "branch")
        self.emit(events.Refused, feature=self.feature, reason=refusal.code, message=str(refusal))
        return kind(refusal)

    def short_of(self, needed: Pico, purpose: str = "its next call") -> Refusal:
        left = to_usd(self.account.available or 0)
        return out_of_money(self.path, purpose, to_usd(needed), left, own_share=self.has_own_share)

    def wait_for(self, need: Approval | Shortfall | None) -> Refusal:
        """Stop here until the run is resumed. A helper's wait is passed up with no need of its own."""
        if self.run_state.journal is None:
            raise SetupError("Only a run with a store can wait; give the Runtime a store.")
        self.run_state.waiting += [need] if need else []
        self.stop_reason = self.stop_reason or Refusal(
            WAITING, f"{self.path} is waiting; run the same id again to go on."
        )
        return self.stop_reason

    def save(self, reason: str | None = None, entries: Sequence[Entry] = ()) -> None:
        """Write this branch as it stands to the store, unless an earlier owner has had the last word on it."""
        if (journal := self.run_state.journal) and not (self.earlier and self.earlier.is_final):
            now, changes = journal.store._backend.now(), encode([each[1:] for each in self.adaptations]).decode()
            self._opened = self._opened or now
            state = (self.key, self.role, self.account.cap, reason, changes, self._opened, now if reason else None)
            journal.write(branch=BranchRecord(self.run_id, self.tenant or "", self.path, *state), entries=entries)

    async def commit(self) -> Refusal | None:
        """Wait until the store has all that the run has recorded. If it can't be sure of that, it says why."""
        if not ((journal := self.run_state.journal) and journal.has_uncommitted):
            return None
        if self.stop_reason and self.stop_reason.code != WAITING:  # one call may wait for approval while another has it
            return self.stop_reason
        try:
            with Interruptible(self):
                refusal = await journal.commit()
        except Stopped as stop:
            refusal = Refusal(stop.reason, str(stop))
        self.stop_reason = self.stop_reason or refusal
        return refusal

    def add_funds(self, amount: Pico) -> None:
        self.account.add_funds(amount)
        self.topped_up(amount)
        self.adapted("topped_up", f"the application added {shown(amount)} to the budget")

    def topped_up(self, amount: Pico) -> None:
        self.save()
        self.emit(
            events.ToppedUp, amount=to_usd(amount), share=self.share, budget=optional_usd(self.run_state.account.cap)
        )

    def open(
        self, name: str, share: Pico | None, *, role: str = "", limits: Limits | None = None, key: str = ""
    ) -> Self:
        """A child, whose share is held here until it closes. A resumed run finds it again by `name` and `key`."""
        recovery, key = self.run_state.recovery, f"{name} {key}"
        earlier = recovery.reopen(self.path, key) if recovery else None
        if recovery and earlier and share is not None:
            share = recovery.share(earlier, share, self.account.available)
        if refusal := self.stop_reason or self._spawn_refusal(name, None if earlier else share):
            raise self.refuse(refusal)
        child = self.attach(earlier.path if earlier else self._new_path(name), share, role, key, earlier)
        if limits:
            child.inherited = self.run_state.chain(narrow(child.inherited.limits, limits))
            child.chain = child.inherited.without_default_steps
        return child

    def attach(
        self, path: str, share: Pico | None, role: str, key: str, earlier: EarlierBranch | None, opened: float = 0
    ) -> Self:
        """A child whose path and share have been decided."""
        self.run_state.results[path] = None
        carried = (earlier.spent, earlier.assumed) if earlier else (0, 0)
        account = Account(share, self.account, *carried, is_reserve=role == "synthesizer")
        child = type(self)(self.run_state, account, self._chain_for_children, self, path, role)
        self._children[child] = None
        child.key, child.earlier, child._opened = key, earlier, earlier.opened if earlier else opened
        if earlier:
            child.adaptations = earlier.adaptations
        child.save()
        if self.watched:
            child.emit(events.Spawned, parent=self.path, role=role, share=child.share, spent=child.spent)
        return child

    @property
    def _chain_for_children(self) -> Chain:
        """An agent's helpers inherit only its limits on money and effort."""
        if self.chain is self.inherited or not self.role:
            return self.inherited
        return self.run_state.chain(narrow(self.inherited.limits, ceilings_of(self.chain.limits)))

    def remembers(self, name: str, key: str = "") -> bool:
        """Whether such a child was opened before the run was resumed, and has not been opened again."""
        return bool(self.run_state.recovery and self.run_state.recovery.knows(self.path, f"{name} {key}"))

    def _new_path(self, name: str) -> str:
        path = base = f"{self.path}/{name}" if self.parent else name
        namesakes = self.run_state.namesakes
        while path in self.run_state.results or path == ROOT:
            namesakes[base] = namesakes.get(base, 1) + 1
            path = f"{base}-{namesakes[base]}"
        return path

    def _spawn_refusal(self, name: str, share: Pico | None) -> Refusal | None:
        limits, available = self.chain.limits, self.account.available
        if "/" in check_name(name, "A branch's name"):
            raise SetupError(f"A branch's name can't hold a slash, which separates the parts of a path: {name!r}.")
        if self.depth >= limits.max_depth:
            return Refusal("max_depth_exceeded", f"{self.path} is {self.depth} levels deep; raise max_depth.")
        if len(self._children) >= limits.max_children:
            message = f"{self.path} has {limits.max_children} children open; close some, or raise max_children."
            return Refusal("max_children_exceeded", message)
        if share is not None and available is not None and share > available:
            return self.short_of(share, f"the share of {name}")
        return None

    def interrupt(self, why: Refusal) -> None:
        """Refuse new calls, here and below, and interrupt the work under way."""
        self.stop_reason = self.stop_reason or why
        for timer in self.timers:
            timer.at(0)
        for child in self._children:
            child.interrupt(why)

    def interruption(self) -> Refusal:
        """Why a timer of this branch went off, when it was not one attempt's own timeout."""
        return self.stop_reason or Refusal(
            "deadline_exceeded", f"{self.path} ran out of time; raise the run's deadline."
        )

    def check_open(self) -> None:
        if self.stop_reason or has_passed(self.deadline):
            raise self.refuse(self.interruption())

    def interruptible(self) -> "Interruptible":
        self.check_open()
        return Interruptible(self)

    @property
    def is_late(self) -> bool:
        return has_passed(self.deadline)

    def begin(self) -> None:
        """Mark work that must reach its end before this branch may close."""
        self._busy += 1

    def finish(self) -> None:
        self._busy -= 1
        if self._quiet and not self._busy:
            self._quiet.set()

    async def close(self, reason: str = "closed") -> None:
        """End the calls in flight, wait until they are settled, and return the rest of the share."""
        self.interrupt(
            Refusal("branch_closed", f"{self.path} is closed; make its calls inside its `async with` block.")
        )
        if self._busy or self._children:
            await to_completion(self._drain(reason))
        else:
            self._release(reason)

    async def _drain(self, reason: str) -> None:
        if self._busy:
            self._quiet = self._quiet or asyncio.Event()
            await self._quiet.wait()
        for child in list(self._children):
            await child._drain("closed")
        self._release(reason)

    def _release(self, reason: str) -> None:
        if not self.account.is_open:
            return
        self.account.close()
        if self.parent:
            del self.parent._children[self]
            if reason in _OUT_OF_MONEY:
                self.run_state.ran_out.add(self.role)
            if reason == "closed":  # an agent's end is saved with its result
                self.save(reason)
            if self.watched:
                self.emit(events.Ended, reason=reason, spent=self.spent)


class Interrupted(Stopped):
    """The branch was ended, or its deadline passed, while this work was under way."""


class Interruptible(Timeout):
    """A block that ends when its branch does. It may be given an earlier limit, and then raises TimeoutError."""

    __slots__ = ("_state",)

    def __init__(self, state: BranchState) -> None:
        self._state = state

    def __enter__(self) -> Self:
        state = self._state
        Timeout.__enter__(self)
        state.timers.append(self)
        if state.deadline is not None:
            self.at(state.deadline)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        state = self._state
        state.timers.remove(self)
        try:
            Timeout.__exit__(self, kind)
        except TimeoutError:
            if not (state.stop_reason or state.is_late):
                raise
            why = state.interruption()
            raise Interrupted(why.code, why.message) from None
