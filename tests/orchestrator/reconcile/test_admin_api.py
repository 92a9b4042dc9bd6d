import json
from datetime import UTC, datetime

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from openai.types.admin.organization import UsageCompletionsResponse, UsageCostsResponse

from earmark.orchestrator import SetupError
from earmark.orchestrator.reconcile import _admin_api as admin_api
from earmark.orchestrator.reconcile import fetch_bill, read_bill
from earmark.orchestrator.testing import BillingReports


async def test_admin_key_goes_to_another_server_only_when_given_and_is_in_no_error(week, monkeypatch):
    monkeypatch.setenv(f"{week.vendor.upper()}_ADMIN_KEY", key := "sk-admin-0123456789")
    async with BillingReports(week.sim, admin_key=key) as reports:
        assert len((await fetch_bill(week.vendor, week.first, week.last, url=reports.url, admin_key=key)).costs) == 7
        for other in (None, "sk-admin-9876543210"):
            with pytest.raises(SetupError, match=r"answered 401 .* check that the key is an admin key") as refused:
                await fetch_bill(week.vendor, week.first, week.last, url=reports.url, admin_key=other)
            assert "9876543210" not in str(refused.value)


async def test_busy_server_is_asked_again_and_endless_pages_are_refused(week, monkeypatch):
    monkeypatch.setattr(admin_api, "_FIRST_PAUSE_S", 0)
    statuses = iter([429, 503])

    async def answer(request):
        return web.json_response({"data": [], "has_more": True, "next_page": "again"}, status=next(statuses, 200))

    async with RawTestServer(answer) as server:
        with pytest.raises(SetupError, match="have no end"):
            await fetch_bill(week.vendor, week.first, week.last, url=str(server.make_url("")))


@pytest.mark.parametrize("vendor", ["openai"])
async def test_pages_that_the_sdk_accepts_and_saves_are_read(week, tmp_path):
    await week.call(week.right)
    start = int(datetime(2026, 3, 2, tzinfo=UTC).timestamp())
    async with openai.AsyncOpenAI(base_url=f"{week.reports.url}/v1", api_key="x", admin_api_key="x") as client:
        usage = client.admin.organization.usage
        for kind, ask in ((UsageCompletionsResponse, usage.completions), (UsageCostsResponse, usage.costs)):
            page = kind.model_validate((await ask(start_time=start, end_time=start + 86_400)).to_dict())
            (tmp_path / f"{kind.__name__}.json").write_text(json.dumps([page.model_dump()]))
    found = await week.reconcile(read_bill(*tmp_path.glob("*.json")))
    assert found.ledger == found.billed == week.sim.bill
