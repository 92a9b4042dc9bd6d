"""Holding one call in the shared store, after those that were waiting before it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.gateway.callers import Caller
from earmark.orchestrator.ledger import Row
from earmark.orchestrator.runtime.resume.journal import unavailable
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


class TooLarge(Exception):
    """The hold was not placed, and a smaller one may be. The call keeps its place in line."""

    def __init__(self, room: Pico) -> None:
        self.room = room


class Lines:
    """Calls that only others' open holds are keeping back: one line for each ceiling."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s
        self.lengths: Counter[Line] = Counter()
        self.fronts: dict[Line, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.settled: dict[str, asyncio.Event] = {}
        """By tenant, while any of its calls is waiting."""


class Books:
    """The store, as one request sees it. Call `leave_line` when the request is over."""

    def __init__(self, store: Store, lines: Lines, caller: Caller) -> None:
        self.store, self._lines, self._caller = store, lines, caller
        self._names = (caller.key.tenant, caller.run, caller.agent)
        self.least, self.is_rough = 0, False
        """As in `Ask`, for the next hold."""
        self.verdict: Verdict | None = None
        self._maybe_held: Row | None = None
        self._line: Line | None = None
        self._is_in_front = False
        self._deadline = float("inf")

    @property
    def line_ahead(self) -> Line | None:
        if not (waiting := self._lines.lengths):
            return None
        return next((self._names[:size] for size in _SCOPES.values() if self._names[:size] in waiting), None)

    async def hold(self, row: Row) -> Refusal | None:
        if not self._line and (line := self.line_ahead):
            await self._join(line)
        try:
            while True:
                settled = self._lines.settled.setdefault(self._names[0], asyncio.Event()) if self._line else None
                self.verdict = verdict = await self._ask(row)
                if not (verdict.refusal and verdict.waits):
                    break
                if settled is None:
                    await self._join(self._names[: _SCOPES[verdict.refusal.code]])
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ASK_AGAIN_S):
                        await settled.wait()
        except StoreUnavailable as trouble:
            return unavailable(trouble)
        if verdict.shrink_to is not None:
            raise TooLarge(verdict.shrink_to)
        self.leave_line()
        return verdict.refusal

    async def _join(self, line: Line) -> None:
        """Whoever is in front has an earlier deadline, so getting there can't outlast ours."""
        self._line, self._deadline = line, asyncio.get_running_loop().time() + self._lines.wait_s
        self._lines.lengths[line] += 1
        self._is_in_front = await self._lines.fronts[line].acquire()

    def leave_line(self) -> None:
        lines, line, self._line = self._lines, self._line, None
        if line:
            if self._is_in_front:
                lines.fronts[line].release()
            lines.lengths[line] -= 1
            if not lines.lengths[line]:
                del lines.lengths[line], lines.fronts[line]

    async def _ask(self, row: Row) -> Verdict:
        caller, self._maybe_held, row.at = self._caller, row, self.store.now()
        gives_up = bool(self._line) and asyncio.get_running_loop().time() >= self._deadline
        ask = Ask(row, caller.key, caller.run_cap, self.least, self.is_rough, gives_up)
        verdict: Verdict = await self.store.commit(Write(caller.key.tenant, caller.run, pooled=ask))
        if not verdict.is_held:
            self._maybe_held = None
        return verdict

    def settle(self, row: Row, entries: Sequence[Entry]) -> None:
        if row is self._maybe_held:
            row.ended = self.store.now()
            self.store.put(Write(self._caller.key.tenant, self._caller.run, settlement=row))
            if settled := self._lines.settled.pop(self._caller.key.tenant, None):
                settled.set()
