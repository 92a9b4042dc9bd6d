"""The pages over a gateway's store, and over runs on Temporal."""

from datetime import timedelta

import aiohttp
import pytest

from earmark.orchestrator import Store
from earmark.orchestrator.gateway import Gateway, create_key
from earmark.orchestrator.review import figures
from earmark.orchestrator.testing import Simulator

expect = pytest.importorskip("playwright.async_api", reason="Install playwright to test in a browser.").expect


async def test_a_gateways_refusals_keys_and_models_are_shown(page, dashboard, shared_location):
    store = Store(shared_location)
    await store.set_tenant("acme", budget=10)
    await store.set_tenant("frozen", budget=0)
    key = await create_key(store, "acme", label="ci", models=["claude-sonnet-*"], expires=timedelta(days=30))
    async with (
        Simulator() as simulator,
        Gateway(store, anthropic_url=simulator.url, openai_url=simulator.url, provider_keys={"anthropic": "k"}) as gate,
        aiohttp.ClientSession(gate.url) as client,
    ):

        async def call(secret, model="claude-sonnet-4-6", **labels):
            body = {"model": model, "max_tokens": 100, "messages": [{"role": "user", "content": "Go"}]}
            headers = {f"X-Earmark-{name.replace('_', '-')}": value for name, value in labels.items()}
            async with client.post("/v1/messages", json=body, headers=headers | {"x-api-key": secret}) as response:
                await response.read()
                return response.status

        assert (await call(key), await call(key, "claude-haiku-4-5")) == (200, 403)
        assert await call(key, run="poor", run_cap="0.000001") == 429
        frozen = await create_key(store, "frozen")
        assert [await call(frozen) for _ in range(3)] == [429] * 3
    url = await dashboard(store)
    await page.goto(url("/review"))
    await expect(page.locator("#refusals .pill")).to_have_text(
        ["tenant budget exceeded, 3 times", "model not allowed, 1 time", "workflow budget exceeded, 1 time"]
    )
    await page.locator("#refusals").get_by_role("link", name="poor").click()
    await expect(page.locator("#why")).to_contain_text("1 call was refused. The call needs up to")
    await page.goto(url("/tenants?tenant=acme"))
    await expect(page.locator("#keys tbody tr")).to_contain_text(["the models claude-sonnet-*"])
    assert key not in await page.content()
    await page.goto(url("/models"))
    for card, name in (("#by-model", "claude-sonnet-4-6"), ("#by-host", "anthropic")):
        await expect(page.locator(f"{card} tbody .name")).to_have_text(name)
        await expect(page.locator(f"{card} .spent")).to_have_text(figures.cents(simulator.bill))
