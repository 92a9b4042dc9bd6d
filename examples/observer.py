"""Mirror spend into your own books, and veto calls that a tenant's credit can't cover."""

from decimal import Decimal

from scripts import simulated

from earmark.agents import Agent
from earmark.orchestrator import Branch, CallRefused, CallReservation, CallSettlement, Runtime
from earmark.orchestrator.testing import Say


class Credit:
    """It holds the worst case, as the ledger does, so that concurrent runs can't overdraw a tenant together."""

    def __init__(self, balances: dict[str | None, Decimal]) -> None:
        self.balances = balances

    async def reserving(self, reservation: CallReservation, run: Branch) -> None:
        if reservation.worst_case > self.balances[reservation.tenant]:
            raise CallRefused("org_budget_exhausted", f"{reservation.tenant} is out of credit.")
        self.balances[reservation.tenant] -= reservation.worst_case

    async def settled(self, settlement: CallSettlement, run: Branch) -> None:
        self.balances[settlement.tenant] += settlement.worst_case - settlement.charge


credit = Credit({"acct_1": Decimal("0.05")})
runtime = Runtime(observer=credit)
agent = Agent(simulated(lambda prompt: Say("A report.", output_tokens=1000)), max_tokens=1200)

for _ in range(4):
    result = runtime.run_sync(agent, "Write a report", "0.50", tenant="acct_1")
    print(f"{result.agents[0].stop_reason:22} spent ${result.spent:.4f}, credit ${credit.balances['acct_1']:.4f}")
