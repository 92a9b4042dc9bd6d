"""The thread that talks to the database, so that the event loop never waits for a disk or a lock."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from earmark.orchestrator.store import batch
from earmark.orchestrator.store.batch import Write
from earmark.orchestrator.store.database import Database, StoreUnavailable
from earmark.orchestrator.store.leases import Lease

logger = logging.getLogger("earmark")

_MAX_BATCH = 1_000
_LINGER_S = 0.002
"""A settlement that nobody waits for is likely to be followed by a hold, and can share its commit."""
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5


class Writer(threading.Thread):
    """Writes land in the order that they were put. While the store is away they wait here, and none is dropped."""

    def __init__(
        self, connect: Callable[[], Database], lease: Lease, clock: Callable[[], float], after: "Writer | None"
    ) -> None:
        super().__init__(name="earmark-store", daemon=True)
        self.trouble: StoreUnavailable | None = None
        self.clock_offset = 0.0
        self.holds_lease = False
        self._connect, self._lease, self._clock = connect, lease, clock
        self._queue: queue.SimpleQueue[Write | None] = queue.SimpleQueue()
        self._db: Database | None = None
        self._abandoned = threading.Event()
        self._upkeep_at = 0.0
        self._after = after

    def now(self) -> float:
        return self._clock() + self.clock_offset

    def put(self, write: Write) -> None:
        self._queue.put(write)

    def finish(self, patience_s: float) -> None:
        """Blocks until all that was put has landed, or patience runs out."""
        self._queue.put(None)
        self.join(patience_s)
        if self.is_alive():
            self._abandoned.set()
            if self.holds_lease:
                logger.error("The store did not come back. Calls that it has open will be charged their holds.")

    def run(self) -> None:
        if self._after:
            self._after.join()
            self._after = None
        try:
            while (writes := self._next()) is not None:
                self._deliver(writes, self._commit(writes))
            if self.holds_lease and self._db:
                with suppress(StoreUnavailable), self._db.writing():
                    self._lease.expire(self._db, self.now())
        except _Abandoned:
            pass
        finally:
            if self._db:
                self._db.close()

    def _next(self) -> list[Write] | None:
        writes: list[Write] = []
        with suppress(queue.Empty):
            write = self._queue.get(timeout=self._lease.length_s / 4)
            is_awaited, linger_until = False, time.monotonic() + _LINGER_S
            while write is not None:
                writes.append(write)
                if len(writes) == _MAX_BATCH:
                    return writes
                is_awaited |= write.answer is not None
                write = self._queue.get(timeout=0 if is_awaited else max(0, linger_until - time.monotonic()))
            if not writes:
                return None
            self._queue.put(None)
        return writes

    def _commit(self, writes: list[Write]) -> list[Exception | None]:
        try:
            self._persist(writes)
        except Exception as error:
            if len(writes) > 1:  # one bad write must not take the others with it
                return [failure for write in writes for failure in self._commit([write])]
            if not (writes and writes[0].answer):
                logger.error("The store rejected a write with %s.", type(error).__name__)
            return [error] * len(writes)
        return [None] * len(writes)

    def _persist(self, writes: list[Write]) -> None:
        pause_s, again = _FIRST_PAUSE_S, False
        while not self._abandoned.is_set():
            try:
                self._try(writes, again)
            except StoreUnavailable as trouble:
                self.trouble, again = trouble, True
                if self._db and self._db.is_broken:
                    self._db.close()
                    self._db = None
                self._abandoned.wait(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            else:
                self.trouble = None
                return
        raise _Abandoned

    def _try(self, writes: list[Write], again: bool) -> None:
        if self._db is None:
            self._db = self._connect()
            self.clock_offset = self._db.clock_offset
        db, lease = self._db, self._lease
        if again:
            lease.lenient_until = self.now() + min(lease.length_s / 2, 4 * _LONGEST_PAUSE_S)
        if self.holds_lease and not 0 < self._upkeep_at - self.now() <= lease.length_s:
            with db.writing():
                lease.renew(db, now := self.now())
            with db.writing():
                lease.sweep(db, now)
            self._upkeep_at = now + lease.length_s / 4
        if writes:
            with db.writing():
                batch.apply(db, self.now(), lease, writes, again=again)

    def _deliver(self, writes: list[Write], failures: list[Exception | None]) -> None:
        by_loop = defaultdict(list)
        for write, failure in zip(writes, failures, strict=True):
            if write.answer:
                by_loop[write.answer.get_loop()].append((write.answer, write.result, failure))
        for loop, answers in by_loop.items():
            with suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(_resolve, answers)


class _Abandoned(BaseException):
    pass


def _resolve(answers: list[tuple["asyncio.Future[object]", object, Exception | None]]) -> None:
    for answer, result, failure in answers:
        if answer.done():
            continue
        if failure:
            answer.set_exception(failure)
        else:
            answer.set_result(result)
