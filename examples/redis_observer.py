"""Mirror spend into Redis: python redis_observer.py redis://127.0.0.1:6379"""

import asyncio
import math
import sys
import time
from decimal import Decimal

from redis.asyncio import Redis
from scripts import simulated

from earmark.agents import Agent
from earmark.orchestrator import Branch, CallReservation, CallSettlement, Runtime

NANO = 10**9
# A call has one row, and its tenant's total is the sum of the rows. A row only moves forward, so repeats do nothing.
WRITE = """
local row, open, total, amount, state, now = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2], ARGV[3]
local had = redis.call('HMGET', row, 'amount', 'state')
if had[2] == 'settled' or (had[2] and state == 'held') then return end
redis.call('DECRBY', total, had[1] or 0)
redis.call('INCRBY', total, amount)
redis.call('HSET', row, 'amount', amount, 'state', state)
if state == 'held' then redis.call('ZADD', open, now, row) else redis.call('ZREM', open, row) end
"""
SWEEP = """
local stale = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', ARGV[1])
for _, row in ipairs(stale) do redis.call('HSET', row, 'state', 'assumed'); redis.call('ZREM', KEYS[1], row) end
return #stale
"""


class RedisMirror:
    """A call counts at its worst case until it is settled."""

    def __init__(self, redis: Redis, prefix: str = "earmark") -> None:
        self.redis, self.prefix = redis, prefix

    async def reserving(self, reservation: CallReservation, run: Branch) -> None:
        await self._write(reservation, reservation.worst_case, "held")

    async def settled(self, settlement: CallSettlement, run: Branch) -> None:
        await self._write(settlement, settlement.charge, "settled")

    async def sweep(self, older_than_s: float = 900) -> int:
        """Close the rows of processes that died. The provider may have billed them, so their worst case stands."""
        return int(await self.redis.eval(SWEEP, 1, f"{self.prefix}:open", time.time() - older_than_s))

    async def total(self, tenant: str) -> Decimal:
        return Decimal(int(await self.redis.get(f"{self.prefix}:tenant:{tenant}") or 0)) / NANO

    async def _write(self, call: CallReservation, usd: Decimal, state: str) -> None:
        keys = [f"{self.prefix}:{key}" for key in (f"call:{call.call_id}", "open", f"tenant:{call.tenant}")]
        await self.redis.eval(WRITE, 3, *keys, math.ceil(usd * NANO), state, time.time())


async def main(url: str) -> None:
    async with Redis.from_url(url) as redis:
        mirror = RedisMirror(redis, "earmark-example")
        before = await mirror.total("acct_1")
        result = await Runtime(observer=mirror).run(Agent(simulated("A report.")), "Report", "0.50", tenant="acct_1")
        await mirror.sweep()
        assert await mirror.total("acct_1") - before == result.spent
        print(f"Redis and the ledger agree on ${result.spent}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
