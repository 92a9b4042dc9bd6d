"""What the runtime, the gateway and the command line use of a store, and applications don't."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from earmark.agents.threads import in_own_thread
from earmark.orchestrator.store import schema
from earmark.orchestrator.store.batch import Write
from earmark.orchestrator.store.database import MEMORY, Database, StoreError, StoreUnavailable
from earmark.orchestrator.store.leases import Lease
from earmark.orchestrator.store.writer import Writer

T = TypeVar("T")

_OPEN_S = 10


class Backend:
    def __init__(
        self, location: str | Path, lease_s: float, timeout_s: float, wait_s: float, clock: Callable[[], float]
    ) -> None:
        self._location = schema.locate(location)
        self.lease_s, self.timeout_s, self.wait_s, self._clock = lease_s, timeout_s, wait_s, clock
        self._users, self._was_open = 0, False
        self._writer: Writer
        self._purpose: str | None = None
        self._connect: Callable[[], Database] = partial(schema.connect, self._location, create=True)
        if self._location == MEMORY:  # it lasts as long as this object does
            self._connect = cache(self._connect)

    async def __aenter__(self) -> Self:
        if not self._users:
            self.lease = Lease(self.lease_s)
            self.queues: dict[str, asyncio.Lock] = {}
            """This process's runs that wait for each tenant, so that only the first of them keeps asking."""
            self._purpose = None
            self._writer = Writer(
                self._connect, self.lease, self._clock, after=self._writer if self._was_open else None
            )
            self._was_open = True
            self._writer.start()
        self._users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            await in_own_thread(partial(self._writer.finish, self.timeout_s if self._purpose else 1))

    def now(self) -> float:
        return self._writer.now() if self._users else self._clock()

    def put(self, write: Write) -> None:
        """It lands as soon as it can, however long the store is away."""
        self._writer.put(write)

    async def commit(self, write: Write, timeout_s: float | None = None) -> Any:
        """Wait until it has landed. After a timeout or a cancellation, it still lands later."""
        write.answer = answer = asyncio.get_running_loop().create_future()
        self._writer.put(write)
        timer = answer.get_loop().call_later(timeout_s or self.timeout_s, self._time_out, answer)
        try:
            return await answer
        finally:
            timer.cancel()

    def _time_out(self, answer: "asyncio.Future[Any]") -> None:
        if not answer.done():
            answer.set_exception(StoreUnavailable(str(self._writer.trouble or "The store did not answer in time.")))

    async def apply(self, rule: Callable[[Database, float], T], tenant: str = "", run: str = "") -> T:
        """Run a rule in a transaction, under the lock of its tenant or run. It must be safe to repeat."""
        async with self:
            result: T = await self.commit(Write(tenant, run, rule=rule), None if self._purpose else self._open_s)
        return result

    async def read(self, question: Callable[[Database, float], T]) -> T:
        """Ask on a connection of its own, which holds up no call and changes nothing."""
        if self._location == MEMORY:
            return await self.apply(question)

        def ask() -> T:
            with closing(schema.connect(self._location, create=False)) as db, db.reading():
                return question(db, self._clock() + db.clock_offset)

        return await in_own_thread(ask)

    async def serve(self, purpose: str) -> None:
        """Start to hold a lease here, as a `runtime` or a `gateway`."""
        if self._purpose == purpose:
            return
        if (serves := await self.apply(lambda db, _: schema.set_purpose(db, purpose))) != purpose:
            raise StoreError(
                f"This store belongs to a {serves}. A {purpose} needs its own: sharing one would charge each call "
                "twice, and the gateway would no longer be an independent check."
            )
        self._purpose, self._writer.holds_lease = purpose, True

    @property
    def is_serving(self) -> bool:
        return bool(self._users and self._purpose)

    @property
    def _open_s(self) -> float:
        return min(_OPEN_S, self.timeout_s)

    async def check_exists(self) -> None:
        """A question about a mistyped path must not leave a new, empty store there."""
        if not self._purpose:
            await self.read(lambda db, _: None)
