"""A funding policy of your own: heavy tasks go first, two run at a time, and none may cost over a third of the run."""

import asyncio
from collections.abc import Sequence
from decimal import Decimal

from scripts import simulated, uneven_reading

from earmark.agents import Planner, Synthesizer, Worker
from earmark.orchestrator import Runtime, Workflow
from earmark.orchestrator.funding import FundingPolicy, Funds, PlannedTask, TopUpRequest


class HeavyFirst(FundingPolicy):
    """Each method that is left out keeps its default. Amounts are `Decimal` dollars."""

    def order(self, tasks: Sequence[PlannedTask]) -> Sequence[PlannedTask]:
        return sorted(tasks, key=lambda task: -task.weight)

    def width(self, funds: Funds) -> int:
        return 2

    def shares(self, waiting: Sequence[PlannedTask], room: int, funds: Funds) -> Sequence[Decimal]:
        return [min(share, funds.budget / 3) for share in super().shares(waiting, room, funds)]

    def top_up(self, request: TopUpRequest, funds: Funds) -> Decimal | None:
        allowed = funds.budget / 3 - request.share
        if request.needed > allowed:
            return Decimal(0)  # refused, so the worker writes up what it has
        amount = super().top_up(request, funds)
        return None if amount is None else min(amount, allowed)


async def read(page: int) -> str:
    """Read one page of the archive."""
    return f"Page {page}. " + "Some words. " * 1_000


async def main() -> None:
    model = simulated(uneven_reading)
    team = Workflow(Planner(model, graph=True), Worker(model, tools=[read]), Synthesizer(model), funding=HeavyFirst())
    async with Runtime() as runtime:
        result = await runtime.run(team, "Survey the archive", "3.00")
    for agent in result.agents:
        if agent.role == "worker":
            print(f"{agent.path} had ${agent.share:.2f} and spent ${agent.spent:.2f}: {agent.stop_reason}")
    print(f"{result.status}: ${result.spent:.2f} of ${result.budget:.2f}")


asyncio.run(main())
