"""A store, as applications and the runtime use it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from typing_extensions import TypedDict

from earmark.agents.errors import SetupError
from earmark.guards.amounts import Amount
from earmark.orchestrator.ledger.rows import check_name
from earmark.orchestrator.store import journal, schema, tenants
from earmark.orchestrator.store.batch import Write
from earmark.orchestrator.store.database import MEMORY, Database, StoreError, StoreUnavailable
from earmark.orchestrator.store.leases import Lease
from earmark.orchestrator.store.tenants import PERIODS, Period, Tenant
from earmark.orchestrator.store.writer import Writer

T = TypeVar("T")

_OPEN_S = 10
_PRUNED_AT_ONCE = 200


class TenantSettings(TypedDict, total=False):
    """What is left out stays as it is, and None removes a limit."""

    budget: Amount | None
    period: Period
    run_cap: Amount | None
    feature_caps: Mapping[str, Amount | None]
    agent_cap: Amount | None
    """For gateways, like `call_cap`. A runtime has shares and `Limits` instead."""
    call_cap: Amount | None


class Store:
    """A SQLite file, a postgresql:// URL, or `:memory:`. Keep it open with `async with`, or let each use open it.

    Args:
        lease_s: How long after a process falls silent its holds are charged and its runs may be taken over.
        timeout_s: How long work waits for a store that is unreachable, locked or full.
        wait_s: How long a run waits its turn behind its tenant's other runs.
        clock: Unix time, for tests.
    """

    def __init__(
        self,
        location: str | Path,
        *,
        lease_s: float = 30,
        timeout_s: float = 30,
        wait_s: float = 60,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if not (lease_s > 0 and timeout_s > 0 and wait_s >= 0):
            raise SetupError("A store needs lease_s and timeout_s above zero, and wait_s of zero or more.")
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
            await asyncio.to_thread(self._writer.finish, self.timeout_s if self._purpose else 1)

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

        return await asyncio.to_thread(ask)

    async def serve(self, purpose: str) -> None:
        """Start to hold a lease here, as a `runtime` or a `gateway`."""
        if self._purpose == purpose:
            return
        if (serves := await self.apply(lambda db, _: schema.dedicate(db, purpose))) != purpose:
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

    async def set_tenant(self, name: str, **settings: Unpack[TenantSettings]) -> Tenant:
        """Create a tenant or change it. A new one's period is a month."""
        given: dict[str, Any] = dict(settings)
        check_name(name, "A tenant's name")
        if unknown := given.keys() - TenantSettings.__optional_keys__:
            raise SetupError(f"A tenant has no {unknown.pop()!r}; it has {', '.join(TenantSettings.__annotations__)}.")
        if given.get("period", "month") not in PERIODS:
            raise SetupError(f"A period is one of {', '.join(PERIODS)}, not {given['period']!r}.")
        caps = {
            check_name(feature, "A feature"): None if cap is None else tenants.stored(cap, "run cap")
            for feature, cap in given.pop("feature_caps", {}).items()
        }
        columns = {
            key: value if key == "period" or value is None else tenants.stored(value, key.replace("_", " "))
            for key, value in given.items()
        }

        def change(db: Database, now: float) -> Tenant:
            tenants.change(db, name, columns, caps)
            return tenants.describe(db, name, now)

        return await self.apply(change, name)

    async def tenants(self) -> list[Tenant]:
        async with self:
            await self._sweep()
            return await self.read(lambda db, now: [tenants.describe(db, name, now) for name in tenants.names(db)])

    async def tenant(self, name: str) -> Tenant:
        """Raises `SetupError` if it has neither been set up nor spent anything."""

        def describe(db: Database, now: float) -> Tenant | None:
            self.lease.clear_up(db, now, name, "")
            known = "SELECT 1 FROM tenants WHERE name = ? UNION ALL SELECT 1 FROM spend WHERE tenant = ? LIMIT 1"
            return tenants.describe(db, name, now) if db.one(known, name, name) else None

        await self._check_exists()
        if tenant := await self.apply(describe, check_name(name, "A tenant's name")):
            return tenant
        raise SetupError(f"There is no tenant {name!r} in this store; `earmark tenant list` shows those that are.")

    async def mark(self, run_id: str, *, useful: bool | None, tenant: str | None = None) -> None:
        """Record whether a run's answer was of use, for reports."""
        sql = "UPDATE runs SET useful = ? WHERE run = ? AND tenant = ? RETURNING 1"
        values = (None if useful is None else int(useful), check_name(run_id, "run_id"), tenant or "")
        await self._check_exists()
        if not await self.apply(lambda db, _: db.run(sql, *values), tenant or "", run_id):
            raise SetupError(f"There is no run {run_id!r} {f'of {tenant}' if tenant else 'without a tenant'} here.")

    async def prune(self, older_than: timedelta) -> tuple[int, int]:
        """Drop the transcripts of runs that ended that long ago. Returns how many runs, and how many bytes."""
        runs = size = 0
        async with self:
            await self._sweep()
            before = self.now() - older_than.total_seconds()
            while old := await self.apply(lambda db, _: journal.prunable(db, before, _PRUNED_AT_ONCE)):
                sizes = await asyncio.gather(*(self._prune(run, tenant) for run, tenant in old))
                runs, size = runs + len(old), size + sum(sizes)
        return runs, size

    async def _prune(self, run: str, tenant: str) -> int:
        return await self.apply(lambda db, _: journal.prune(db, run, tenant), tenant, run)

    async def _check_exists(self) -> None:
        """A question about a mistyped path must not leave a new, empty store there."""
        if not self._purpose:
            await self.read(lambda db, _: None)

    async def _sweep(self) -> None:
        await self._check_exists()
        await self.apply(self.lease.sweep)
