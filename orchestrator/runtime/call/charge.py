"""The life of one hold: placed, shown to the observer, settled, and reported."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import TypeVar, TypeVarTuple

from anyio.lowlevel import checkpoint_if_cancelled

from earmark.agents.errors import Stopped
from earmark.agents.messages import Reply
from earmark.agents.shield import to_completion
from earmark.guards import Refusal
from earmark.orchestrator import events
from earmark.orchestrator.budget.money import Pico, shown
from earmark.orchestrator.ledger import Basis, Overdrawn, Row
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.throttle import Throttle
from earmark.orchestrator.runtime.observer import CallRefused, ObserverError
from earmark.orchestrator.runtime.tree.scope import Interrupted, Scope
from earmark.orchestrator.store.journal import Entry

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

ABANDONED = "stream_abandoned"
"""The reason code, and the message of the cancellation, when a stream loses its reader."""


class Charge:
    """Creating one places the hold. From then on, `report` must be awaited, whatever happens."""

    __slots__ = ("_admitted", "_scope", "_sent", "entries", "reply", "row")

    def __init__(self, scope: Scope, row: Row) -> None:
        scope.check_open()
        try:
            scope.account.hold(row)
        except Overdrawn:
            raise scope.refuse(scope.short_of(row.hold)) from None
        self._scope, self.row = scope, row
        self._admitted = self._sent = False
        self.reply: Reply | None = None
        self.entries: Sequence[Entry] = ()
        scope.begin()
        scope.shared.rows.append(row)
        if scope.watched:
            scope.emit(events.Held, call=row.reservation())

    async def announce(self) -> None:
        """Make the hold durable, and give the observer its veto."""
        if books := self._scope.shared.books:
            with self._scope.interruptible():
                refusal = await books.hold(self.row)
            if refusal:
                self._scope.ending = self._scope.ending or refusal
                raise self._scope.refuse(refusal)
        if self._scope.shared.observer is None:
            return
        try:
            await to_completion(self._reserving())
        except CallRefused as veto:
            raise self._scope.refuse(veto.refusal) from veto
        except Exception as error:
            message = f"The observer's reserving() raised {type(error).__name__}, so nothing was sent."
            raise self._scope.refuse(Refusal("call_refused_by_host", message)) from error

    async def _reserving(self) -> None:
        await self._observe("reserving", self.row.reservation())
        self._admitted = True

    async def _observe(self, method: str, record: object) -> None:
        try:
            result = getattr(self._scope.shared.observer, method)(record, self._scope)
            if isawaitable(result):
                async with asyncio.timeout(self._scope.chain.limits.observer_timeout_s):
                    await result
        except SystemExit as error:  # at the end of a task, it would stop the event loop
            raise RuntimeError("The observer tried to end the process.") from error

    async def send(
        self, timeout_s: float | None, throttle: Throttle | None, work: Callable[[*Ts], Awaitable[T]], *arguments: *Ts
    ) -> T:
        """Do the paid work, unless the branch ends first. Waiting for the throttle is free, and is not timed."""
        scope = self._scope
        try:
            with scope.interruptible() as timer:
                if throttle:
                    await throttle.enter()
                try:
                    scope.check_open()
                    await checkpoint_if_cancelled()  # or an anyio cancellation would be met only once "sent"
                    if timeout_s is not None:
                        timer.after(timeout_s)
                    self._sent = True
                    return await work(*arguments)
                finally:
                    if throttle:
                        throttle.leave()
        except TimeoutError:
            if not timer.expired:
                raise
        raise CallFailed("provider_timeout", f"{self.row.model} did not answer within {timeout_s:g} seconds.")

    def settle(self, amount: Pico, basis: Basis) -> None:
        scope, row = self._scope, self.row
        scope.account.settle(row, amount, basis)
        if row.charge > row.hold:
            scope.ending = scope.ending or Refusal(
                "hold_breached",
                f"A call of {scope.path} cost {shown(row.charge)}, above its hold of {shown(row.hold)}; "
                "check the model's price, its declared ceiling, and that the server honours output limits.",
            )

    def fail(self, error: BaseException) -> None:
        """Charge the hold, unless nothing can have been billed. A charge that is already settled stands."""
        row = self.row
        if self._sent and getattr(error, "billed", True):
            self.settle(row.hold, "assumed")
        else:
            self.settle(0, "void")
        row.error = error.reason if isinstance(error, Stopped) else type(error).__name__
        if ABANDONED in (row.error, *error.args[:1]):
            row.outcome, row.error = "abandoned", ABANDONED
        elif isinstance(error, asyncio.CancelledError):
            row.outcome = row.error = "cancelled"
        elif isinstance(error, Interrupted):
            row.outcome = "cancelled"
        else:
            row.outcome = "failed" if self._sent else "refused"

    async def report(self) -> None:
        scope, row = self._scope, self.row
        try:
            if books := scope.shared.books:
                books.settle(row, self.entries)
            if scope.watched or row.charge > row.hold:
                scope.emit(events.Settled, call=row.settlement())
            if self._admitted:
                await to_completion(self._observe("settled", row.settlement()))
        except Exception as error:
            if row.error != "cancelled":  # replacing a cancellation would swallow it
                raise self._broken(error) from error
            scope.refuse(Refusal("observer_failed", str(self._broken(error))))
        finally:
            scope.finish()

    def _broken(self, error: Exception) -> ObserverError:
        message = (
            f"The observer's settled() raised {type(error).__name__}; the charge of {shown(self.row.charge)} stands."
        )
        return ObserverError("observer_failed", message, reply=self.reply)
