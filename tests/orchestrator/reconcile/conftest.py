from contextlib import AsyncExitStack, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from earmark.guards import Limits, Refusal
from earmark.orchestrator import Price, Runtime, Stopped, Store
from earmark.orchestrator.reconcile import fetch_bill, reconcile
from earmark.orchestrator.review import report
from earmark.orchestrator.testing import BillingReports, Fault, Rates, Say, Simulator

FIRST = date(2026, 3, 2)
LAST = FIRST + timedelta(days=6)
RIGHT = {"anthropic": "claude-sonnet-4-6", "openai": "gpt-5"}
WRONG = {"anthropic": "claude-haiku-4-5", "openai": "gpt-5-mini"}


class Week:
    """One vendor's account. Earmark prices the output of its `wrong` model at $4, and the vendor bills $5."""

    first, last = FIRST, LAST

    def __init__(self, vendor, location):
        self.vendor, self.right, self.wrong = vendor, RIGHT[vendor], WRONG[vendor]
        self.now, self.move, self.bill_outside = 0.0, None, Decimal(0)
        self.at(0)
        self.store = Store(location, clock=lambda: self.now, lease_s=10**8)
        rates = {self.right: Rates("3", "15"), self.wrong: Rates("1", "5")}
        self.sim = Simulator(lambda _: self.move, rates=rates, clock=lambda: self.now)
        self.reports = BillingReports(self.sim, page_days=3)

    def at(self, day, hour=12.0):
        self.now = datetime(FIRST.year, FIRST.month, FIRST.day, tzinfo=UTC).timestamp() + 86_400 * day + 3600 * hour

    async def call(self, model, fault=None, tenant="ann", tokens=(21_007, 4_013)):
        """A 500 here is one that the vendor did not bill, which Earmark can't know."""
        say = Say("Done.", input_tokens=0 if fault == 500 else tokens[0], output_tokens=tokens[1])
        self.move, count = Fault(fault, say) if fault else say, len(self.sim.exchanges)
        prices = {f"{self.vendor}:{self.right}": Price("3", "15"), f"{self.vendor}:{self.wrong}": Price("1", "4")}
        client = self.sim.clients[self.vendor].with_options(api_key="sk-earmark")

        def try_once(_):
            return Refusal("tried", "No retry.") if len(self.sim.exchanges) > count else None

        options = {"prices": prices, "limits": Limits(backoff_s=0), "guards": [try_once]}
        runtime = Runtime(store=self.store, clients={self.vendor: client}, **options)
        async with runtime.envelope("5", tenant=tenant) as run:
            with suppress(Stopped):
                await run.call(f"{self.vendor}:{model}", "word " * 5_000, max_tokens=8_000)
        if fault == 500:
            self.sim.bill -= self.sim.exchanges.pop(count).cost
        return run

    async def call_outside(self, model, tokens=(50_021, 30_011)):
        self.move, before = Say("Done.", input_tokens=tokens[0], output_tokens=tokens[1]), self.sim.bill
        client = self.sim.clients[self.vendor].with_options(api_key="sk-script", timeout=60)
        if self.vendor == "anthropic":
            await client.messages.create(
                model=model, max_tokens=tokens[1], messages=[{"role": "user", "content": "Hi"}]
            )
        else:
            await client.responses.create(model=model, input="Hi", max_output_tokens=tokens[1])
        self.bill_outside += self.sim.bill - before

    @property
    def bill_for_earmark(self):
        return self.sim.bill - self.bill_outside

    @property
    def key(self):
        return self.reports.key_id("sk-earmark")

    async def fetch(self):
        return await fetch_bill(self.vendor, FIRST, LAST, url=self.reports.url)

    async def reconcile(self, bill=None, **options):
        self.at(9)
        return await reconcile(self.store, bill or await self.fetch(), FIRST, LAST, **options)

    async def ledger(self):
        return (await report(self.store, since=None)).total.spent

    def export(self, folder):
        paths = [folder / "usage.csv", folder / "costs.csv"]
        for path in paths:
            path.write_text(self.reports.as_csv(self.vendor, path.stem), encoding="utf-8", newline="")
        return paths


@pytest.fixture(params=["anthropic", "openai"])
def vendor(request):
    return request.param


@pytest.fixture
async def open_week(vendor):
    async with AsyncExitStack() as stack:

        async def open_week(location=":memory:"):
            week = Week(vendor, location)
            for part in (week.store, week.sim, week.reports):
                await stack.enter_async_context(part)
            return week

        yield open_week


@pytest.fixture
async def week(open_week):
    return await open_week()
