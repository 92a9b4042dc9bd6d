"""Holding one call in the shared store, after those that were waiting before it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from earmark.guards import Refusal
from earmark.orchestrator.gateway.callers import Caller
from earmark.orchestrator.ledger import Row
from earmark.orchestrator.runtime.journal import unavailable
from earmark.orchestrator.store.batch import Write
from earmark.orchestrator.store.ceilings import Ask, Verdict
from earmark.orchestrator.store.database import StoreUnavailable
from earmark.orchestrator.store.journal import Entry
from earmark.orchestrator.store.store import Store

_ASK_AGAIN_S = 0.05
"""A settlement in another process gives no sign."""
_SCOPES = {"tenant_budget_exceeded": 1, "workflow_budget_exceeded": 2, "agent_budget_exceeded": 3}
"""How much of (tenant, run, agent) names the ceiling that is in the way."""

Line = tuple[str, ...]


class Lines:
    """Calls that only others' open holds are keeping back: one line for each ceiling."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s
        self.lengths: Counter[Line] = Counter()
        self.fronts: dict[Line, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.settled: dict[str, asyncio.Event] = {}
        """By tenant, while any of its calls is waiting."""


class Books:
    """The store, as one request sees it."""

    def __init__(self, store: Store, lines: Lines, caller: Caller) -> None:
        self._store, self._lines, self._caller = store, lines, caller
        self.can_shrink = False
        """The hold could be made smaller, so it is placed only if it leaves plenty, and never waited for."""
        self.verdict: Verdict | None = None
        self._maybe_held: Row | None = None

    async def hold(self, row: Row) -> Refusal | None:
        names = (self._caller.key.tenant, self._caller.run, self._caller.agent)
        line = next((names[:size] for size in _SCOPES.values() if names[:size] in self._lines.lengths), None)
        try:
            if line is None or self.can_shrink:
                verdict = await self._ask(row, looks_only=line is not None)
                if self.can_shrink or not (verdict.refusal and verdict.waits):
                    return verdict.refusal
                line = names[: _SCOPES[verdict.refusal.code]]
            return await self._wait(row, line)
        except StoreUnavailable as trouble:
            return unavailable(trouble)

    async def _wait(self, row: Row, line: Line) -> Refusal | None:
        lines, deadline = self._lines, asyncio.get_running_loop().time() + self._lines.wait_s
        lines.lengths[line] += 1
        try:
            async with lines.fronts[line]:  # whoever is in front has an earlier deadline, so this can't outlast ours
                while True:
                    is_last = asyncio.get_running_loop().time() >= deadline
                    settled = lines.settled.setdefault(line[0], asyncio.Event())
                    verdict = await self._ask(row, gives_up=is_last)
                    if is_last or not verdict.waits:
                        return verdict.refusal
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_ASK_AGAIN_S):
                            await settled.wait()
        finally:
            lines.lengths[line] -= 1
            if not lines.lengths[line]:
                del lines.lengths[line], lines.fronts[line]

    async def _ask(self, row: Row, *, looks_only: bool = False, gives_up: bool = False) -> Verdict:
        caller, self._maybe_held, row.at = self._caller, row, self._store.now()
        ask = Ask(row, caller.key.id, caller.run_cap, self.can_shrink, looks_only, gives_up)
        verdict: Verdict = await self._store.commit(Write(caller.key.tenant, caller.run, pooled=ask))
        if verdict.refusal:
            self._maybe_held = None
        self.verdict = verdict
        return verdict

    def settle(self, row: Row, entries: Sequence[Entry]) -> None:
        if row is self._maybe_held:
            row.ended = self._store.now()
            self._store.put(Write(self._caller.key.tenant, self._caller.run, settlement=row))
            if settled := self._lines.settled.pop(self._caller.key.tenant, None):
                settled.set()
