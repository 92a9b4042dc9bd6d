"""Holding one call in the shared store, after those that were waiting before it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from earmark.guards import Refusal
from earmark.orchestrator._ledger import Account, Row
from earmark.orchestrator._runtime.resume.journal import unavailable
from earmark.orchestrator._store.batch import Write
from earmark.orchestrator._store.ceilings import HoldDecision, HoldRequest
from earmark.orchestrator._store.database import StoreUnavailable
from earmark.orchestrator._store.journal import Entry
from earmark.orchestrator._store.store import Store
from earmark.orchestrator.gateway._callers import Caller

_ASK_AGAIN_S = 0.05
"""A settlement in another process gives no sign."""
_SCOPES = {"tenant_budget_exceeded": 1, "workflow_budget_exceeded": 2, "agent_budget_exceeded": 3}
"""How much of (tenant, run, agent) names the ceiling that is in the way."""

HELD_BACK = "rate_limited_by_holds"
"""A runtime retries a reason that starts with `rate_limited`, and takes a gateway's others as final."""

QueueKey = tuple[str, ...]


class NeedsCount(Exception):
    """The hold was not placed, since a count may make it smaller. The call keeps its place in the queue."""


class WaitQueues:
    """Calls that will fit once the calls in flight have settled: one queue for each ceiling."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s
        self.lengths: Counter[QueueKey] = Counter()
        self.fronts: dict[QueueKey, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.settled: dict[str, asyncio.Event] = {}
        """By tenant, while any of its calls is waiting."""


class GatewayHolds:
    """The store, as one request sees it. Call `leave_queue` when the request is over."""

    def __init__(self, store: Store, queues: WaitQueues, caller: Caller) -> None:
        self.store, self._queues, self._caller = store, queues, caller
        self._names = (caller.key.tenant, caller.run, caller.agent)
        self.account = Account(None)
        self.least, self.per_output, self.is_rough, self.names_limit = 0, 0, False, True
        """As in `HoldRequest`, for the next hold."""
        self.decision: HoldDecision | None = None
        self._maybe_held: Row | None = None
        self._queue: QueueKey | None = None
        self._is_in_front = False
        self._deadline = float("inf")

    @property
    def queue_ahead(self) -> QueueKey | None:
        if not (waiting := self._queues.lengths):
            return None
        return next((self._names[:size] for size in _SCOPES.values() if self._names[:size] in waiting), None)

    async def hold(self, row: Row) -> Refusal | None:
        if not self._queue and (queue := self.queue_ahead):
            await self._join(queue)
        try:
            while True:
                settled = self._queues.settled.setdefault(self._names[0], asyncio.Event()) if self._queue else None
                self.decision = decision = await self._request_hold(row)
                if not (decision.refusal and decision.waits):
                    break
                if settled is None:
                    await self._join(self._names[: _SCOPES[decision.refusal.code]])
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ASK_AGAIN_S):
                        await settled.wait()
        except StoreUnavailable as trouble:
            return unavailable(trouble)
        if decision.needs_count:
            raise NeedsCount
        self.leave_queue()
        if lowered := decision.lowered:
            self.account.lower(row, lowered.hold)
            row.output_limit = lowered.output_limit
        if decision.refusal and decision.refusal.code in _SCOPES and not decision.is_final:
            figures = decision.refusal.message.partition(";")[0]
            return Refusal(HELD_BACK, f"{figures}; try again, once the calls in flight have ended.")
        return decision.refusal

    async def _join(self, queue: QueueKey) -> None:
        """Whoever is in front has an earlier deadline, so getting there can't outlast ours."""
        self._queue, self._deadline = queue, asyncio.get_running_loop().time() + self._queues.wait_s
        self._queues.lengths[queue] += 1
        self._is_in_front = await self._queues.fronts[queue].acquire()

    def leave_queue(self) -> None:
        queues, queue, self._queue = self._queues, self._queue, None
        if queue:
            if self._is_in_front:
                queues.fronts[queue].release()
            queues.lengths[queue] -= 1
            if not queues.lengths[queue]:
                del queues.lengths[queue], queues.fronts[queue]

    async def _request_hold(self, row: Row) -> HoldDecision:
        caller, self._maybe_held, row.at = self._caller, row, self.store._backend.now()
        gives_up = bool(self._queue) and asyncio.get_running_loop().time() >= self._deadline
        leaves_room = not caller.input_bound  # a runtime, which sends its bound, has shared out its money itself
        request = HoldRequest(
            row,
            caller.key,
            caller.run_cap,
            self.least,
            self.is_rough,
            gives_up,
            self.per_output,
            leaves_room,
            self.names_limit,
        )
        decision: HoldDecision = await self.store._backend.commit(
            Write(caller.key.tenant, caller.run, gateway_hold=request)
        )
        if not decision.is_held:
            self._maybe_held = None
        return decision

    def settle(self, row: Row, entries: Sequence[Entry]) -> None:
        if row is self._maybe_held:
            row.ended = self.store._backend.now()
            self.store._backend.put(Write(self._caller.key.tenant, self._caller.run, settlement=row, entries=entries))
            if settled := self._queues.settled.pop(self._caller.key.tenant, None):
                settled.set()
