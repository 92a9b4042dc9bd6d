"""The filter is kept and agrees with the figures, and nothing that is typed leads to a dead end."""

import pytest

expect = pytest.importorskip("playwright.async_api", reason="Install playwright to test in a browser.").expect


@pytest.fixture
async def url(dashboard, serve, shared_location, run_paying, page):
    _, runtime = await serve(store=shared_location)
    await run_paying(runtime, "1", tenant="acme", feature="chat", run_id="ticket_1")
    await run_paying(runtime, "2", tenant="acme", feature="search", run_id="shared")
    await run_paying(runtime, "4", tenant="globex", feature="chat", run_id="shared")
    await run_paying(runtime, "8", run_id="nobody's")
    await runtime.store.set_tenant("acme", budget=50)
    yield await dashboard(runtime.store)
    page.errors[:] = [error for error in page.errors if "404" not in error]


async def test_leaving_a_box_applies_it_and_the_filter_outlives_a_visit_to_a_run(page, url):
    spent = page.locator(".stats dd").first
    tenant, feature = (page.get_by_label(name, exact=True) for name in ("Tenant", "Feature"))
    await page.goto(url("/?since=24h"))
    await tenant.press_sequentially("acme")
    await page.keyboard.press("Tab")
    await expect(spent).to_have_text("$3.00")
    await expect(feature).to_be_focused()
    await page.keyboard.type("chat")
    await page.keyboard.press("Tab")
    await expect(spent).to_have_text("$1.00")
    await expect(page.locator("#budgets")).to_contain_text("whatever period or feature is chosen")
    for name in ("Runs", "ticket_1", "Review", "Overview"):
        await page.get_by_role("link", name=name, exact=True).click()
    await expect(spent).to_have_text("$1.00")
    await expect(page.get_by_role("link", name="24h")).to_have_attribute("aria-current", "true")
    await feature.clear()
    await page.keyboard.press("Tab")
    await expect(spent).to_have_text("$3.00")
    await page.go_back()
    await expect(spent).to_have_text("$1.00")
    assert [await tenant.input_value(), await feature.input_value()] == ["acme", "chat"]


async def test_a_pasted_id_opens_or_offers_links_and_keeps_the_filter(page, url):
    async def go_to(typed):
        await page.goto(url("/runs?since=24h"))
        await page.get_by_label("Go to run id").fill(typed)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")

    for typed in (" ticket_1 ", '"ticket_1"', "tick"):
        await go_to(typed)
        await expect(page.locator("h1")).to_have_text("ticket_1")
    for typed, offered in (
        ("TICKET_1", ["ticket_1"]),
        ("ket_1", ["ticket_1"]),
        ("zzz", []),
        ("shared", ["shared"] * 2),
    ):
        await go_to(typed)
        await expect(page.locator("a.id")).to_have_text(offered)
        await expect(page.get_by_role("link", name="24h")).to_have_attribute("aria-current", "true")
    await page.get_by_role("row").filter(has_text="globex").get_by_role("link").click()
    await expect(page.locator(".stats dd").first).to_have_text("$4.0000")


async def test_a_mistyped_name_offers_the_right_one_and_work_without_a_tenant_can_be_chosen(page, url):
    await page.goto(url("/?tenant=ACME&feature=chat+"))
    await expect(page.get_by_label("Tenant", exact=True)).to_have_value("ACME")
    await page.get_by_role("link", name="acme", exact=True).click()
    await expect(page.locator(".stats dd").first).to_have_text("$1.00")
    await page.goto(url("/?tenant=globex&feature=search"))
    await page.get_by_role("link", name="Clear the filters").click()
    await page.locator("#by-tenant").get_by_role("link", name="(none)").click()
    await expect(page.locator(".stats dd").first).to_have_text("$8.00")
