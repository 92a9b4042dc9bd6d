import copy
import dataclasses
import json
import subprocess
import sys
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

import genai_prices
import pytest
from click.testing import CliRunner
from genai_prices.data import providers
from genai_prices.data_units import unit_data

from earmark.orchestrator import Price, RunNotPermitted, SetupError
from earmark.orchestrator._budget import pricelist, update
from earmark.orchestrator._budget.pricelist import STALE_DAYS
from earmark.orchestrator._budget.update import UpdateFailed, reset_prices, update_prices
from earmark.orchestrator.cli import main
from earmark.orchestrator.planning._pricing import find_prices, list_status, price_of
from earmark.orchestrator.testing import Rates

CLAUDE = "anthropic:claude-sonnet-4-6"
BUNDLED = f"genai-prices {genai_prices.__version__}"


def raw(value):
    """The library's objects, as its site serves them."""
    if dataclasses.is_dataclass(value) or type(value).__name__ == "ModelPrice":
        return {key.rstrip("_"): raw(each) for key, each in vars(value).items() if each is not None}
    if isinstance(value, list):
        return [raw(each) for each in value]
    return float(value) if isinstance(value, Decimal) else str(value) if isinstance(value, date) else value


@cache
def bundled_payload():
    wanted = [each for each in providers if each.id in ("anthropic", "openai", "groq")]
    listed = [{"id": each.id, "name": each.name, "api_pattern": "", "models": raw(each.models)} for each in wanted]
    return {"units": unit_data, "providers": listed}


def payload(**sonnet):
    """The bundled list, with Sonnet 4.6 at $4/$20 and with these fields."""
    data = copy.deepcopy(bundled_payload())
    models = data["providers"][0]["models"]
    found = next(model for model in models if model["id"] == "claude-sonnet-4-6")
    found.update({"prices": {"input_mtok": 4, "output_mtok": 20}, "price_variants": []} | sonnet)
    return data


@pytest.fixture
def site():
    """Serves what it is given, and returns the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(server.body) + server.missing))
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    def publish(body, status=200, missing=0):
        server.body = body if isinstance(body, bytes) else json.dumps(body).encode()
        server.status, server.missing = status, missing
        return f"http://127.0.0.1:{server.server_port}/v1/prices"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield publish
        server.shutdown()


def rates(model=CLAUDE):
    price = price_of(model)
    return price.bands[0].input, price.bands[0].output


def test_a_model_has_all_its_tiers_and_thresholds():
    price = price_of("openai:gpt-6.1-sol")
    found = {(band.tier, band.above): (band.input, band.output, band.cache_read) for band in price.bands}
    assert found["standard", 0] == (2, 10, Decimal("0.10"))
    assert found["standard", 272_000] == (4, 15, Decimal("0.20"))
    assert found["flex", 0][:2] == (1, 5)
    assert (price.source, price.is_override) == (BUNDLED, False) and price.context_window > 272_000


def test_an_own_price_replaces_the_listed_one():
    price = price_of(CLAUDE, {CLAUDE: Price(1, 2)})
    (band,) = price.bands
    assert (band.input, band.cache_write, price.is_override) == (1, Decimal("1.25"), True)


def test_models_are_found_without_a_prefix_or_by_part_of_their_names():
    own = {"openai-chat:llama3:8b": Price(0, 0)}
    assert [each.model for each in find_prices(" Claude-Sonnet-5 ")] == ["anthropic:Claude-Sonnet-5"]
    assert [each.model for each in find_prices("llama3:8b", own)] == list(own)
    assert {CLAUDE, "anthropic:claude-sonnet-5-6"} < {each.model for each in find_prices("sonnet")}
    with pytest.raises(SetupError, match="closest is claude-sonnet-5-6"):
        find_prices("claude-sonet-5-6")


def test_the_list_goes_stale_and_says_what_to_do():
    as_of = list_status().as_of
    assert date(2026, 12, 21) <= as_of <= datetime.now(UTC).date()
    fresh, stale = (list_status(as_of + timedelta(days)) for days in (STALE_DAYS, STALE_DAYS + 1))
    assert (fresh.is_stale, fresh.warnings, stale.is_stale) == (False, [], True)
    assert "31 days old" in stale.warnings[0] and "earmark prices --update" in stale.warnings[0]


@pytest.mark.parametrize("shape", [lambda data: data, lambda data: data["providers"]], ids=["with-units", "providers"])
def test_an_update_changes_only_what_the_site_changed(site, shape):
    (change,) = update_prices(site(shape(payload())))
    assert (change.model, rates()) == (CLAUDE, (4, 20))
    assert (list_status().is_download, list_status().age_days) == (True, 0)
    assert [path.name for path in pricelist.download_path().parent.iterdir()] == ["price-list.json"]
    assert (reset_prices(), reset_prices(), rates()) == (True, False, (3, 15))


def test_a_download_reprices_other_hosts_and_leaves_out_only_what_is_unsound(site):
    data = copy.deepcopy(bundled_payload())
    groq = {model["id"]: model for each in data["providers"] if each["id"] == "groq" for model in each["models"]}
    groq["openai/gpt-oss-120b"]["prices"] = {"input_mtok": 1, "output_mtok": 2}
    groq["openai/gpt-oss-20b"]["prices"] = {"input_mtok": 1e-7, "output_mtok": 2e-7}
    assert len(update_prices(site(data))) == 2 and rates("groq:openai/gpt-oss-120b") == (1, 2)
    with pytest.raises(SetupError, match="not in the price list"):
        price_of("groq:openai/gpt-oss-20b")
    assert price_of("cerebras:gpt-oss-120b").source == BUNDLED


async def test_a_run_is_charged_at_the_download_and_records_its_version(site, serve):
    update_prices(site(payload()))
    simulator, runtime = await serve(sim={"rates": Rates("4", "20")})
    async with runtime.envelope(1) as run:
        await run.call(CLAUDE, "Hello")
    assert run.spent == simulator.bill
    assert run.calls[0].prices == list_status().source
    assert run.calls[0].prices.startswith(f"genai-prices download {datetime.now(UTC).date()} ")


def test_a_later_process_uses_the_download_without_loading_the_bundled_list(site):
    update_prices(site(payload()))
    script = f"""
import sys
from earmark.orchestrator.planning._pricing import price_of
assert "genai_prices" not in sys.modules
print(price_of({CLAUDE!r}).bands[0].input, "genai_prices.data" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "4 False\n"


def test_a_download_gives_way_to_a_later_release_of_the_library(site, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(genai_prices, "__version__", "0.4.1")
        update_prices(site(payload()))
    assert (rates(), list_status().source) == ((3, 15), BUNDLED)
    assert "upgraded" in list_status().warnings[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"[]",
        lambda data: data.replace(b'"input_mtok":4,"output_mtok":20}', b'"input_mtok":1,"output_mtok":20}'),
    ],
    ids=["cut", "empty", "other-json", "one-digit"],
)
async def test_a_damaged_download_is_passed_over_with_a_warning(site, serve, caplog, damage):
    update_prices(site(payload()))
    (path := pricelist.download_path()).write_bytes(damage(path.read_bytes()))
    simulator, runtime = await serve()
    async with runtime.envelope(1) as run:
        await run.call(CLAUDE, "Hello")
    assert (run.spent, run.calls[0].prices) == (simulator.bill, BUNDLED)
    assert "damaged" in caplog.text and "damaged" in list_status().warnings[0]


def later(prices):
    return [
        {"prices": {"input_mtok": 4, "output_mtok": 20}},
        {"constraint": {"start_date": "2999-01-01"}, "prices": prices},
    ]


@pytest.mark.parametrize(
    ("published", "said"),
    [
        (lambda: (payload(), 503), "status 503"),
        (lambda: (payload(), 302), "status 302"),
        (lambda: (payload(), 200, 10), "could not be fetched"),
        (lambda: (b"<html>Sign in</html>",), "not whole JSON"),
        (lambda: ({"models": []},), "not in the format"),
        (lambda: (payload()["providers"][:1],), "lacks most of the models of openai"),
        (lambda: (payload(prices={"input_mtok": -3, "output_mtok": 15}),), "impossible price"),
        (lambda: (payload(prices={"input_mtok": 3e-6, "output_mtok": 15e-6}),), "over 95%"),
        (lambda: (payload(prices=later({"input_mtok": 0, "output_mtok": 0})),), "over 95%"),
        (lambda: (payload(prices=[]),), "not in the format"),
        (lambda: (payload(match={"regex": "("}),), "not in the format"),
        (lambda: (payload(context_window=-1),), "no room"),
        (lambda: (payload() | {"units": {"input_tokens": {"per": 1_000}}},), "another unit"),
        (lambda: (json.dumps(payload()).replace("2026-", "2025-").replace("2027-", "2025-").encode(),), "dates from"),
    ],
)
def test_a_bad_list_is_not_kept(site, published, said):
    update_prices(site(payload(prices={"input_mtok": 5, "output_mtok": 25})))
    with pytest.raises(UpdateFailed, match=said):
        update_prices(site(*published()))
    assert rates() == (5, 25)


def test_an_oversized_list_is_not_read_to_its_end(site, monkeypatch):
    monkeypatch.setattr(update, "MAX_BYTES", 100)
    with pytest.raises(UpdateFailed, match="sent more"):
        update_prices(site(b" " * 1_000))


@pytest.mark.parametrize("url", ["", "prices.json", "ftp://127.0.0.1/prices"])
def test_a_url_must_be_one_that_can_be_trusted(url):
    with pytest.raises(SetupError, match="https://"):
        update_prices(url)


async def test_a_new_kind_of_price_is_refused_rather_than_left_out(site, serve):
    (change,) = update_prices(site(payload(prices={"input_mtok": 3, "output_mtok": 15, "requests_kcount": 5})))
    assert (change.model, change.after) == (CLAUDE, None)
    _, runtime = await serve()
    async with runtime.envelope(1) as run:
        with pytest.raises(RunNotPermitted) as refused:
            await run.call(CLAUDE, "Hello")
    assert refused.value.reason == "unknown_model_pricing"


def test_the_command_updates_and_shows_what_changed(site):
    outcome = CliRunner().invoke(main, ["prices", "--update", "--url", site(payload())])
    assert outcome.exit_code == 0
    assert f"{CLAUDE} $3.00/$15.00 $4.00/$20.00" in " ".join(outcome.stdout.split())
    outcome = CliRunner().invoke(main, ["prices", "--update", "--url", site(b"", 404)])
    assert (outcome.exit_code, rates()) == (1, (4, 20)) and "status 404" in outcome.stderr
    assert (CliRunner().invoke(main, ["prices", "--reset"]).exit_code, rates()) == (0, (3, 15))
