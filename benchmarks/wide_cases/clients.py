"""Requests that an SDK's client writes."""

from wide_cases.common import BUDGET, PRICES, case, over_http

from earmark.orchestrator.gateway import Gateway, create_key
from earmark.orchestrator.testing import Simulator


async def chat(client, size):
    messages = [{"role": ("user", "assistant")[n % 2], "content": "Some earlier words. " * 10} for n in range(size + 1)]
    for _ in range(5):
        await client.messages.create(model="simulated", max_tokens=100, messages=messages)


@case(100, "messages")
async def scoped_client(size):
    async with over_http("Done.") as (_, runtime), runtime.envelope(BUDGET) as run:
        yield lambda: chat(run.client("anthropic"), size)


@case(100, "messages")
async def gateway(size):
    async with Simulator() as sim, Gateway("gateway.db", anthropic_url=sim.url, prices=PRICES) as proxy:
        await proxy.store.set_tenant("acme", budget=BUDGET)
        client = sim.clients["anthropic"].with_options(
            base_url=proxy.url, api_key=await create_key(proxy.store, "acme")
        )
        yield lambda: chat(client, size)
